"""From torch to .tflite: lowering, assembling a template from parts, and specializing it to each shape."""
