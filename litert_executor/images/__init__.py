"""Images in a prompt: from a file, through the tiles that an encoder takes, to the tokens that stand for them."""
