//! `skillgate call`: calls one skill on a running gateway.

use std::{
    io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Args;
use reqwest::{
    Method,
    header::{HeaderName, HeaderValue},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    print,
    remote::RemoteGateway,
    transfer::{self, FileTransfer},
};
use crate::{builtin, file_info::FileInfo, json::JsonText, schema::Parameters};

#[derive(Args)]
pub struct CallCommand {
    /// The skill's name or tool name
    skill: String,
    /// The arguments as a JSON object, or - to read them from standard input
    #[arg(default_value = "{}", value_name = "JSON")]
    arguments: String,
    /// Repeating a call under the same key replays its result [default: a new key]
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    /// Only validate, and print the normalized arguments
    #[arg(long)]
    dry_run: bool,
    /// Why the call is made, for its record
    #[arg(long)]
    reason: Option<String>,
    /// The end user for whom the call is made, and whose files it uses
    #[arg(long, value_name = "USER")]
    on_behalf_of: Option<String>,
    /// Send the end user's credential in a header, from an environment variable. Repeat it for several
    #[arg(long = "credential", value_name = "HEADER=VARIABLE")]
    credentials: Vec<String>,
    /// Save the files that come back in this directory. A file whose name is taken gets a number
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
    #[command(flatten)]
    remote: RemoteGateway,
}

impl CallCommand {
    /// Prints the envelope, and fails unless it is a success and its files are saved as asked.
    pub async fn run(self) -> Result<ExitCode> {
        let text = if self.arguments == "-" { io::read_to_string(io::stdin())? } else { self.arguments };
        let mut arguments: Value =
            crate::json::parse(text.trim_start_matches('\u{FEFF}').as_bytes(), crate::json::MAX_NESTING)
                .context("the arguments are not JSON; write them like '{\"date\": \"today\"}'")?;
        let files = FileTransfer { remote: &self.remote, on_behalf_of: self.on_behalf_of.as_deref() };
        let credentials = self.credentials.iter().map(|it| read_credential(it)).collect::<Result<_>>()?;
        // A directory that cannot be made must be found before a write has run.
        self.save.as_deref().map(transfer::create_dir).transpose()?;
        upload_local_files(files, &self.skill, &mut arguments).await?;

        let key = self.idempotency_key.unwrap_or_else(|| uuid::Uuid::now_v7().to_string());
        let body = json!({
            "skill": self.skill, "arguments": arguments, "idempotency_key": key, "dry_run": self.dry_run, "reason": self.reason,
        });
        let request = files.request(Method::POST, &["invoke"])?.headers(credentials).json(&body);
        let answer = self.remote.send_unchecked(request).await;
        let may_be_running = match &answer {
            Ok((_, envelope)) => envelope["error"]["code"] == "in_progress",
            Err(error) => error.is::<reqwest::Error>(),
        };
        if may_be_running {
            eprintln!("The call may be running. To repeat it safely, add --idempotency-key {}", print::plain(&key));
        }
        let (_, envelope) = answer?;
        print::json(&envelope);
        let returned = Vec::<FileInfo>::deserialize(&envelope["files"]).unwrap_or_default();
        let are_saved = report_files(files, &returned, self.save.as_deref()).await;
        Ok(if envelope["success"] == true && are_saved { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// The value comes from a variable, because other users of the machine can read a command line. No error quotes the
/// flag, in case someone has written the value there.
fn read_credential(flag: &str) -> Result<(HeaderName, HeaderValue)> {
    let usage = "--credential takes a header and a variable that is set, as in X-User-Token=CRM_TOKEN";
    let (header, variable) = flag.split_once('=').context(usage)?;
    let value = std::env::var(variable).ok().context(usage)?;
    Ok((header.parse().context(usage)?, value.trim().parse().context("the credential does not fit in a header")?))
}

/// Uploads the files whose paths stand in the skill's file parameters, and puts their ids there.
async fn upload_local_files(files: FileTransfer<'_>, skill: &str, arguments: &mut Value) -> Result<()> {
    let (skill, arguments) = match arguments["skill"].as_str().filter(|_| skill == builtin::CALL).map(String::from) {
        Some(inner) if arguments["arguments"].is_object() => (inner, &mut arguments["arguments"]),
        _ => (skill.to_owned(), arguments),
    };
    let has_text = JsonText::of(arguments).view().scalars().any(|it| !it.is_key && it.value.as_text().is_some());
    if has_text && let Some(parameters) = parameters_of(files.remote, &skill).await? {
        files.replace_paths(parameters.file_paths(arguments)).await?;
    }
    Ok(())
}

/// Returns `None` if the gateway does not serve the skill to this caller. The call's own error then says why.
async fn parameters_of(remote: &RemoteGateway, skill: &str) -> Result<Option<Parameters>> {
    let name = skill.split('@').next().unwrap_or_default();
    let schema = match builtin::schema_of(name) {
        Some(schema) => schema,
        None => remote.send_unchecked(remote.request(Method::GET, &["skills", name])?).await?.1["parameters"].take(),
    };
    let compiled = Some(schema).filter(Value::is_object).and_then(|schema| Parameters::compile(schema).ok());
    Ok(compiled.map(|(parameters, _)| parameters))
}

/// Lists the files on standard error, so that standard output stays JSON, and saves them if there is a `dir`. Returns
/// false if one could not be saved.
async fn report_files(files: FileTransfer<'_>, returned: &[FileInfo], dir: Option<&Path>) -> bool {
    let mut are_saved = true;
    for file in returned {
        eprintln!("Returned {}", transfer::describe(file));
        let Some(dir) = dir else { continue };
        match files.save(&file.id, dir).await {
            Ok(path) => eprintln!("  saved as {}", print::plain(&path.to_string_lossy())),
            Err(error) => {
                print::error(&error.context("the call has run, but this file is not saved"));
                are_saved = false;
            }
        }
    }
    if !returned.is_empty() && (dir.is_none() || !are_saved) {
        eprintln!("To get a file, run: skillgate download ID");
    }
    are_saved
}
