//! Reads a process's memory, threads and descriptors from `/proc`.
//!
//! The files stay open, so that a measurement is three short system calls and can follow every call.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
};

use rustix::{fs::Dir, process::Pid};

use super::pace::Pace;

/// The position of `data` among the numbers of `statm`. It is the pages that `RLIMIT_DATA` counts, and the main stack.
const DATA_FIELD: usize = 5;
/// Every directory has two links and two entries of its own.
const OWN_ENTRIES: u64 = 2;

#[derive(Default)]
pub struct ProcessUsage {
    /// The bytes that count against `sandbox.memory`. They include each thread's whole stack.
    pub memory: u64,
    pub threads: u64,
    pub descriptors: u64,
}

/// The limits that the kernel holds a process to, whether the sandbox set them or the gateway inherited them.
#[derive(Default)]
pub struct ProcessLimits {
    pub memory: Option<u64>,
    pub descriptors: Option<u64>,
}

pub struct ProcessFiles {
    statm: File,
    task_dir: File,
    descriptor_dir: File,
    /// The descriptors that the latest listing found, on a kernel that does not state their number.
    listed_descriptors: u64,
    listing_pace: Pace,
}

impl ProcessLimits {
    pub fn read(pid: Pid) -> Self {
        let limits = fs::read_to_string(format!("/proc/{}/limits", pid.as_raw_pid())).unwrap_or_default();
        let soft_limit =
            |name| limits.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
        Self { memory: soft_limit("Max data size"), descriptors: soft_limit("Max open files") }
    }
}

impl ProcessFiles {
    pub fn open(pid: Pid) -> io::Result<Self> {
        let open = |name| File::open(format!("/proc/{}/{name}", pid.as_raw_pid()));
        let (statm, task_dir, descriptor_dir) = (open("statm")?, open("task")?, open("fd")?);
        Ok(Self { statm, task_dir, descriptor_dir, listed_descriptors: 0, listing_pace: Pace::default() })
    }

    /// Unless the result `must_be_current`, an older kernel's count of descriptors may be a few milliseconds old.
    pub fn measure(&mut self, must_be_current: bool) -> io::Result<ProcessUsage> {
        let mut statm = [0; 160];
        let length = self.statm.read_at(&mut statm, 0)?;
        let pages = str::from_utf8(&statm[..length]).ok().and_then(|it| it.split(' ').nth(DATA_FIELD)?.parse().ok());
        let pages: u64 = pages.ok_or(io::ErrorKind::InvalidData)?;
        let threads = self.task_dir.metadata()?.nlink().saturating_sub(OWN_ENTRIES);
        // Since Linux 6.2, the size of this directory is the number of descriptors. Before that it is 0.
        let descriptors = match self.descriptor_dir.metadata()?.len() {
            0 => self.list_descriptors(must_be_current)?,
            count => count,
        };
        Ok(ProcessUsage { memory: pages * rustix::param::page_size() as u64, threads, descriptors })
    }

    fn list_descriptors(&mut self, must_be_current: bool) -> io::Result<u64> {
        if must_be_current || self.listing_pace.is_due() {
            let count = || Dir::read_from(&self.descriptor_dir).map(|dir| dir.map_while(Result::ok).count());
            self.listed_descriptors = (self.listing_pace.run(count)? as u64).saturating_sub(OWN_ENTRIES);
        }
        Ok(self.listed_descriptors)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::{
        io::Read,
        process::{Command, Stdio},
    };

    use super::*;

    #[test]
    fn the_listing_for_older_kernels_counts_the_same_descriptors() {
        let mut shell = Command::new("sh");
        shell.args(["-c", "exec 7</dev/null; echo; read -r line"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = shell.spawn().unwrap();
        shell.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let open = fs::read_dir(format!("/proc/{}/fd", shell.id())).unwrap().count() as u64;
        let mut files = ProcessFiles::open(Pid::from_child(&shell)).unwrap();
        let usage = files.measure(true).unwrap();
        assert_eq!((usage.threads, usage.descriptors, files.list_descriptors(true).unwrap()), (1, open, open));
        shell.wait().unwrap();
    }
}
