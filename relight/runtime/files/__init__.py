"""The user's working folder, on its way to the nodes and back.

The controller reads the `code` once, less what `ignoring` keeps back, and records its `provenance`
with the help of `git`. Each node unpacks it into a `working_copy` in its `scratch` folder, and an
`index` tells which of the copy's files have changed since they were stored. After a kill,
`open_files` and `overwrites` find the files that were left half written. A local trial works in a
`trial_folder`, and `relight check` in a `check_folder`. `missing_files` explains a trainer's
"file not found".
"""
