//! `skillgate serve`: prepares the process and runs the gateway.

use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::settings::SettingsFlags;
use crate::telemetry::logging;

#[derive(Args)]
pub struct ServeCommand {
    /// A directory of skills. Repeat it for several [default: ./skills]
    #[arg(long, value_name = "DIR")]
    skills: Vec<String>,
    /// The address to listen on [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    #[command(flatten)]
    settings: SettingsFlags,
}

impl ServeCommand {
    pub async fn run(self) -> Result<()> {
        self.settings.refuse_unnamed_file()?;
        let config = self.settings.load(self.skills, self.listen)?;
        let _flush_on_exit = logging::start(&config.log)?;
        // The usual soft limit of 1,024 descriptors is less than `http.max_connections`.
        let limit = getrlimit(Resource::Nofile);
        let raised = limit.maximum.unwrap_or(u64::MAX).min(65_536);
        _ = setrlimit(Resource::Nofile, Rlimit { current: limit.current.map(|now| now.max(raised)), ..limit });
        crate::server::serve(Arc::new(config)).await
    }
}
