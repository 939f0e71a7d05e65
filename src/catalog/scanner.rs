//! The thread that polls the mounts. An idle poll only calls `stat`, and file-system events bring the next one forward.

use std::{
    collections::HashSet,
    io,
    path::PathBuf,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;

use super::{
    location::Root,
    scan::{ScanResult, Walker},
};
use crate::settings::LiveSettings;

/// Some network file systems do not update a directory's times, so every so many polls the walk is made anyway.
const POLLS_PER_WALK: u32 = 30;
/// The kernel's watches are shared with the user's other programs. Polling covers the remaining directories.
const MAX_WATCHES: usize = 4096;
const MIN_PAUSE: Duration = Duration::from_millis(25);

/// A handle to the thread, which ends when the last clone is dropped.
#[derive(Clone)]
pub struct Scanner {
    shared: Arc<ScannerShared>,
    wake_scanner: SyncSender<()>,
}

#[derive(Default)]
struct ScannerShared {
    /// How many walks have been asked for.
    requests: AtomicU64,
    /// The newest scan that nobody has taken, and the last request made before it began.
    latest: Mutex<Option<(ScanResult, u64)>>,
}

impl Scanner {
    /// `wake` is notified when there is a scan to take.
    pub fn start(settings: LiveSettings, roots: Vec<Root>, wake: Arc<Notify>) -> io::Result<Self> {
        let (wake_scanner, wakeups) = mpsc::sync_channel(1);
        let scanner = Self { shared: Arc::default(), wake_scanner: wake_scanner.clone() };
        let shared = scanner.shared.clone();
        let config = settings.config();
        let watches = config.scan.events.then(|| Watches::start(wake_scanner)).flatten();
        let walker = Walker::new(settings, roots);
        let run = move || poll(walker, watches, config.scan.interval, &shared, &wakeups, &wake);
        thread::Builder::new().name("scanner".into()).spawn(run)?;
        Ok(scanner)
    }

    /// Asks for a whole walk, and returns the request's number.
    pub fn request(&self) -> u64 {
        let number = self.shared.requests.fetch_add(1, Ordering::SeqCst) + 1;
        _ = self.wake_scanner.try_send(());
        number
    }

    /// Takes the newest scan, with the number of the last request that it answers.
    pub fn take(&self) -> Option<(ScanResult, u64)> {
        self.shared.latest.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

fn poll(
    mut walker: Walker,
    mut watches: Option<Watches>,
    interval: Duration,
    shared: &Arc<ScannerShared>,
    wakeups: &Receiver<()>,
    wake: &Notify,
) {
    let (mut answered, mut polls) = (None, 0);
    while Arc::strong_count(shared) > 1 {
        let started = Instant::now();
        let request = shared.requests.load(Ordering::SeqCst);
        polls += 1;
        let walks = answered != Some(request) || polls >= POLLS_PER_WALK || walker.visited_paths.any_changed();
        if walks {
            let scan = walker.walk();
            *shared.latest.lock().unwrap_or_else(PoisonError::into_inner) = Some((scan, request));
            wake.notify_one();
            (answered, polls) = (Some(request), 0);
        }
        // A stream of events must not keep a core busy.
        let pause = (started.elapsed() * 3).max(MIN_PAUSE).min(interval / 2);
        if let Some(watches) = watches.as_mut().filter(|_| walks) {
            watches.watch_only(&walker.visited_paths.directories);
        }
        thread::sleep(pause);
        _ = wakeups.recv_timeout(interval - pause);
    }
}

/// One watch for each directory that the walk read, so that a skipped one costs none.
struct Watches {
    watcher: RecommendedWatcher,
    paths: HashSet<PathBuf>,
    /// Keeps the channel open whatever becomes of the watcher.
    _wake_scanner: SyncSender<()>,
}

impl Watches {
    fn start(wake_scanner: SyncSender<()>) -> Option<Self> {
        // Without the mask, the scan's own reads would be events.
        let settings = notify::Config::default().with_event_kinds(EventKindMask::CORE);
        let sender = wake_scanner.clone();
        RecommendedWatcher::new(move |_| _ = sender.try_send(()), settings)
            .inspect_err(|error| tracing::warn!(%error, "no file-system events; skills are only polled"))
            .ok()
            .map(|watcher| Self { watcher, paths: HashSet::new(), _wake_scanner: wake_scanner })
    }

    fn watch_only(&mut self, directories: &[PathBuf]) {
        let wanted: HashSet<_> = directories.iter().take(MAX_WATCHES).cloned().collect();
        // A watch that fails is ignored, because polling still finds the change.
        self.paths.difference(&wanted).for_each(|path| _ = self.watcher.unwatch(path));
        wanted.difference(&self.paths).for_each(|path| _ = self.watcher.watch(path, RecursiveMode::NonRecursive));
        self.paths = wanted;
    }
}
