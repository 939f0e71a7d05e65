//! Finds out who holds the other end of a loopback connection, so that an open gateway can refuse skills.
//!
//! The kernel names the socket at that end, `/proc` shows which process holds it, and that process's mark (see
//! `process::reaper`) says whether it is a skill's.

mod socket;

use std::{
    fs, io,
    net::SocketAddr,
    os::unix::fs::MetadataExt,
    sync::atomic::{AtomicI32, Ordering},
    thread,
    time::Duration,
};

use socket::TcpSocketInfo;

use super::process::reaper;
use crate::trust::Sender;

/// A socket that is being closed has left its process, but looks open for a moment. This wait is far longer.
const CLOSE_GRACE: Duration = Duration::from_millis(100);

/// The process that held the last connection. It is searched first, since a client usually opens many.
static LAST_HOLDER: AtomicI32 = AtomicI32::new(1);

/// The result of searching all processes for the one that holds a socket.
enum HolderSearch {
    Holder(i32),
    /// These processes would not show their descriptors, and no other holds the socket.
    Hidden(Vec<i32>),
}

/// Says whether a skill is, or may be, at the other end of a connection. Returns `None` for a program that is not a
/// skill, and always on systems other than Linux. This blocks.
pub fn sender(peer: SocketAddr, local: SocketAddr) -> Option<Sender> {
    if !cfg!(target_os = "linux") {
        return None;
    }
    let Some(socket) = TcpSocketInfo::find(peer, local) else { return Some(Sender::Unknown) };
    let hidden = match find_holder(socket) {
        HolderSearch::Holder(pid) => return sender_of(pid),
        HolderSearch::Hidden(hidden) => hidden,
    };

    // No holder was found. Either it hides its descriptors, as another user's program or an SSH tunnel does, or it has
    // closed the socket. It can be a skill only if a skill runs as the user who opened the socket.
    let is_suspect = |pid: &i32| owner_uid(*pid) == Some(socket.uid) && is_skill(*pid) == Some(true);
    if hidden.iter().any(|pid| is_suspect(pid) && is_alive(*pid)) {
        return Some(Sender::Unknown);
    }
    if all_pids().iter().any(is_suspect) {
        thread::sleep(CLOSE_GRACE);
        // A skill may have handed the socket to a child that the first search missed.
        if let HolderSearch::Holder(pid) = find_holder(socket) {
            return sender_of(pid);
        }
    }
    // A socket that is still open has a hidden holder, which is no skill. A closed one may have been anyone's.
    let is_still_open = socket.is_established && TcpSocketInfo::find(peer, local) == Some(socket);
    (!is_still_open).then_some(Sender::Unknown)
}

fn sender_of(holder: i32) -> Option<Sender> {
    LAST_HOLDER.store(holder, Ordering::Relaxed);
    match is_skill(holder) {
        Some(true) => Some(Sender::Skill),
        Some(false) => None,
        None => Some(Sender::Unknown),
    }
}

/// Whether the process is a skill's or an installer's. `None` means that it is gone.
fn is_skill(pid: i32) -> Option<bool> {
    Some(reaper::is_marked(pid)? || !reaper::can_mark() && is_unmarked_skill(pid))
}

/// Where processes cannot be marked, a skill's is known by its variables or by its descent from this gateway.
fn is_unmarked_skill(pid: i32) -> bool {
    let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let mut ancestors = std::iter::successors(parent_pid(pid), |pid| parent_pid(*pid));
    variables.split(|byte| *byte == 0).any(|variable| variable.starts_with(b"SKILL_DATA_DIR="))
        || ancestors.any(|ancestor| ancestor.cast_unsigned() == std::process::id())
}

fn parent_pid(pid: i32) -> Option<i32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

fn find_holder(socket: TcpSocketInfo) -> HolderSearch {
    let (name, last) = (format!("socket:[{}]", socket.inode), LAST_HOLDER.load(Ordering::Relaxed));
    if holds_socket(last, &name).unwrap_or(false) {
        return HolderSearch::Holder(last);
    }
    let mut hidden = Vec::new();
    // A client such as curl has only just started, so the newest processes come first.
    for pid in all_pids().into_iter().rev() {
        match holds_socket(pid, &name) {
            Ok(true) => return HolderSearch::Holder(pid),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => hidden.push(pid),
            Ok(false) | Err(_) => {}
        }
    }
    HolderSearch::Hidden(hidden)
}

/// Whether the process has a descriptor whose link in `/proc` reads `name`.
fn holds_socket(pid: i32, name: &str) -> io::Result<bool> {
    let descriptors: Vec<_> = fs::read_dir(format!("/proc/{pid}/fd"))?.collect::<Result<_, _>>()?;
    for descriptor in descriptors.iter().rev() {
        match fs::read_link(descriptor.path()) {
            Ok(target) if target.as_os_str() == name => return Ok(true),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(false)
}

fn all_pids() -> Vec<i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn owner_uid(pid: i32) -> Option<u32> {
    fs::metadata(format!("/proc/{pid}")).ok().map(|process| process.uid())
}

/// A process that has exited stays listed until its parent waits for it, but it has no command line.
fn is_alive(pid: i32) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_counts_as_a_persons_only_while_someone_holds_it() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = TcpStream::connect(local).unwrap();
        let (_served, peer) = listener.accept().unwrap();
        assert_eq!(sender(peer, local), None);
        client.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(sender(peer, local), None);
        drop(client);
        // A process that another test is starting may have a copy of the socket for a moment.
        assert!((0..10_000).any(|_| sender(peer, local) == Some(Sender::Unknown)));
    }
}
