//! Finds out who holds the other end of a loopback connection, so that an open gateway can refuse skills.
//!
//! The kernel names the socket at that end, `/proc` shows which process holds it, and the mark that the warden gives
//! to every skill process says whether that process is a skill's.

mod socket;

use std::{
    fs, io,
    net::SocketAddr,
    os::unix::fs::MetadataExt,
    sync::atomic::{AtomicI32, Ordering},
    thread,
    time::Duration,
};

use socket::Socket;

use super::warden;
use crate::trust::Sender;

/// A socket that is being closed has left its process, but looks open for a moment. This is far longer than that moment.
const CLOSING: Duration = Duration::from_millis(100);

/// The process that held the last connection. It is searched first, since a client usually opens many.
static LAST_HOLDER: AtomicI32 = AtomicI32::new(1);

/// What the search through the processes found.
enum Search {
    Holder(i32),
    /// These processes would not show their descriptors, and no other holds the socket.
    Hidden(Vec<i32>),
}

/// Blocking. `None` for a program that is no skill, and always on systems other than Linux.
pub fn sender(peer: SocketAddr, local: SocketAddr) -> Option<Sender> {
    if !cfg!(target_os = "linux") {
        return None;
    }
    let Some(socket) = Socket::find(peer, local) else { return Some(Sender::Unknown) };
    let hidden = match search(socket) {
        Search::Holder(pid) => return sender_of(pid),
        Search::Hidden(hidden) => hidden,
    };

    // The holder is out of sight, as another user's program or an SSH tunnel is, or else it has let go of the socket.
    let is_suspect = |pid: &i32| owner(*pid) == Some(socket.uid) && is_skill(*pid) == Some(true);
    if hidden.iter().any(|pid| is_suspect(pid) && is_alive(*pid)) {
        return Some(Sender::Unknown);
    }
    if processes().iter().any(is_suspect) {
        thread::sleep(CLOSING);
        // A skill may have handed the socket to a child that the first search missed.
        if let Search::Holder(pid) = search(socket) {
            return sender_of(pid);
        }
    }
    let is_still_open = socket.is_established && Socket::find(peer, local) == Some(socket);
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

/// `None` if the process is gone.
fn is_skill(pid: i32) -> Option<bool> {
    Some(warden::is_marked(pid)? || !warden::can_mark() && is_unmarked_skill(pid))
}

/// Where processes cannot be marked, a skill's is known by its variables or by its descent from this gateway.
fn is_unmarked_skill(pid: i32) -> bool {
    let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let mut ancestors = std::iter::successors(parent(pid), |pid| parent(*pid));
    variables.split(|byte| *byte == 0).any(|variable| variable.starts_with(b"SKILL_DATA_DIR="))
        || ancestors.any(|ancestor| ancestor.cast_unsigned() == std::process::id())
}

fn parent(pid: i32) -> Option<i32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

fn search(socket: Socket) -> Search {
    let (name, last) = (format!("socket:[{}]", socket.inode), LAST_HOLDER.load(Ordering::Relaxed));
    if holds(last, &name).unwrap_or(false) {
        return Search::Holder(last);
    }
    let mut hidden = Vec::new();
    // A client such as curl has only just started, so the newest processes come first.
    for pid in processes().into_iter().rev() {
        match holds(pid, &name) {
            Ok(true) => return Search::Holder(pid),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => hidden.push(pid),
            Ok(false) | Err(_) => {}
        }
    }
    Search::Hidden(hidden)
}

fn holds(pid: i32, name: &str) -> io::Result<bool> {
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

fn processes() -> Vec<i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn owner(pid: i32) -> Option<u32> {
    fs::metadata(format!("/proc/{pid}")).ok().map(|process| process.uid())
}

/// A process that has exited stays listed until it is reaped, but it has no command line.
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
