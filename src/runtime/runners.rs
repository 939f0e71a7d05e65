//! The runners are the gateway's own code that runs inside a skill's process.

/// Each runner's name on disk, and its source.
pub const RUNNERS: [(&str, &str); 24] = [
    ("skillgate_worker.py", include_str!("runners/skillgate_worker.py")),
    ("skillgate_call.py", include_str!("runners/skillgate_call.py")),
    ("skillgate_completion.py", include_str!("runners/skillgate_completion.py")),
    ("skillgate_files.py", include_str!("runners/skillgate_files.py")),
    ("skillgate_ownership.py", include_str!("runners/skillgate_ownership.py")),
    ("skillgate_shared.py", include_str!("runners/skillgate_shared.py")),
    ("skillgate_report.py", include_str!("runners/skillgate_report.py")),
    ("skillgate_collection.py", include_str!("runners/skillgate_collection.py")),
    ("skillgate_function.py", include_str!("runners/skillgate_function.py")),
    ("skillgate_arguments.py", include_str!("runners/skillgate_arguments.py")),
    ("skillgate_docstring.py", include_str!("runners/skillgate_docstring.py")),
    ("skillgate_schemas.py", include_str!("runners/skillgate_schemas.py")),
    ("skillgate_source.py", include_str!("runners/skillgate_source.py")),
    ("skillgate_scientific.py", include_str!("runners/skillgate_scientific.py")),
    ("skillgate_pydantic.py", include_str!("runners/skillgate_pydantic.py")),
    ("worker.cjs", include_str!("runners/worker.cjs")),
    ("call.cjs", include_str!("runners/call.cjs")),
    ("files.cjs", include_str!("runners/files.cjs")),
    ("report.cjs", include_str!("runners/report.cjs")),
    ("collection.cjs", include_str!("runners/collection.cjs")),
    ("schemas.cjs", include_str!("runners/schemas.cjs")),
    ("typescript.mjs", include_str!("runners/typescript.mjs")),
    ("redirects.cjs", include_str!("runners/redirects.cjs")),
    ("modules.cjs", include_str!("runners/modules.cjs")),
];
