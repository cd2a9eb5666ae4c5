"""Warm starts and --preload, as seen from inside the job's processes. `agent.warm` decides which twins a node keeps.

A twin is a worker or a command that was started early, and waits at the end of Python's start-up with its imports
done. A cold start does the same imports at the same point, and does not wait. Then Python runs the main program.

`start` runs at that point. `imports` does the imports, `twin` the waiting, and `actor` what is left when a worker
becomes an actor. `launcher` starts a twin, and `check` tries --preload as a node starts.
"""
