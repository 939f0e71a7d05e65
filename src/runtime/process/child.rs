//! Waits for a process that the gateway has started.
//!
//! That is usually the process that Tokio forked. To enter a pid namespace, that process must fork a *successor* and
//! exit. The successor is the gateway's child too, but Tokio does not know of it.

use std::{
    io::{self, Read},
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
};

use rustix::process::{Pid, WaitOptions, waitpid};
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};

/// A child that is dropped is waited for in the background.
pub enum Child {
    Forked(tokio::process::Child),
    Successor(Successor),
}

pub struct Successor {
    pid: Pid,
    /// Present once the process has been waited for. Its id may be another process's from then on.
    status: Option<ExitStatus>,
}

impl Child {
    /// Starts the command. If it is to have a successor, `forked` gets the id of each process that it forks, and the
    /// last of those is the successor.
    pub fn spawn(mut command: Command, forked: Option<io::PipeReader>) -> io::Result<Self> {
        let first = command.spawn();
        let Some(mut forked) = forked else { return first.map(Self::Forked) };
        // `spawn` returns only when the first process has exited, so every id is in the pipe. Its end is not waited for,
        // because a process that another thread is starting may hold it open.
        let mut ids = vec![0; rustix::io::ioctl_fionread(&forked)? as usize];
        forked.read_exact(&mut ids)?;
        let pids = ids.as_chunks().0.iter().filter_map(|id| Pid::from_raw(i32::from_ne_bytes(*id)));
        let last = pids.map(|pid| Successor { pid, status: None }).reduce(|_, later| later);
        // Tokio would keep the first process as a zombie until some other child ends.
        let mut first = first?;
        tokio::spawn(async move { first.wait().await });
        last.map(Self::Successor).ok_or_else(|| io::Error::other("it was killed as it started"))
    }

    pub fn pid(&self) -> Option<Pid> {
        match self {
            Self::Forked(child) => child.id().and_then(|id| Pid::from_raw(id.cast_signed())),
            Self::Successor(successor) => Some(successor.pid),
        }
    }

    /// This is cancel-safe.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        match self {
            Self::Forked(child) => child.wait().await,
            Self::Successor(Successor { status: Some(status), .. }) => Ok(*status),
            Self::Successor(Successor { pid, status }) => Ok(*status.insert(wait_for(*pid).await?)),
        }
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        if let (None, Ok(tokio)) = (self.status, tokio::runtime::Handle::try_current()) {
            tokio.spawn(wait_for(self.pid));
        }
    }
}

async fn wait_for(pid: Pid) -> io::Result<ExitStatus> {
    let mut child_ended = signal(SignalKind::child())?;
    loop {
        if let Some((_, status)) = waitpid(Some(pid), WaitOptions::NOHANG)? {
            return Ok(ExitStatus::from_raw(status.as_raw()));
        }
        child_ended.recv().await.ok_or(io::ErrorKind::Interrupted)?;
    }
}
