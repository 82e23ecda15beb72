"""The drafters that `drafter=` names. Each is the file of that name here, with `make(setup) -> Proposer | None`."""
