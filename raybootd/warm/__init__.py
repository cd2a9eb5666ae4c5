"""Warm starts, as seen from inside the job's processes. `agent.warm` decides which twins a node keeps.

A twin is an idle Python process that has imported installed libraries ahead of time. It takes the place of one
process that is about to start, if nothing that those imports have read is different there.

`launcher` is a twin's main program, and `twin` its life. `loading` imports the libraries and notes what they read.
`hidden` keeps them out of sight until the program imports them itself. `worker` runs in each of Ray's workers as it
starts. This package needs the standard library only, since it runs before the user's program.
"""
