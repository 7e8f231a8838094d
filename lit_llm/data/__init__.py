"""From files to batches: reading, formats, chat templates, selection, the plan and packing."""
