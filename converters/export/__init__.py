"""From torch to .tflite: lowering, shape specialization and edits of the flatbuffer."""
