"""Everything about policies, from the text that names one to the actions that it returns.

Imports run down this list:

- `loading` turns a reference into a policy that is ready to run.
- `formats` holds a loader for each kind of checkpoint.
- `references` finds what a reference names, and `calling` calls a policy of any kind.
- `files` reads archives, pickles, YAML and state dicts without running their code.
- `known_formats` lists the formats.
"""
