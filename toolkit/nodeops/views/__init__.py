"""Tables, figures, widgets and reports. A view is a list of blocks, drawn alike wherever it is shown."""
