"""Sends the user's working folder to the nodes, and stores the files that trainers write in it.

The controller reads the `code` once, leaving out what `ignoring` excludes, and records its
`provenance` with the help of `git`. Each node unpacks the code into a `working_copy` in its
`scratch` folder, and an `index` tracks which files there have changed since they were stored. After
a kill, `open_files` finds the half-written files and `overwrites` undoes them.

A local trial works in a `trial_folder`, and `relight check` in a `check_folder`. `missing_files`
adds a hint to a trainer's "file not found" error.
"""
