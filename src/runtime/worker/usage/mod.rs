//! Watches what a worker holds after each call, so that one whose skill leaks is replaced before a call fails.
//!
//! A worker's *warm-up* is its import and its first call. A shared worker warms up again whenever it has more calls at
//! once than ever before. What it gains then is taken to be needed, as a model or a thread for each call is. What it
//! gains at other times may be a leak, and once that fills half of the room that was left, the worker is *worn out*.

mod gauge;
mod pace;
mod process_files;
mod temporary_files;

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::{Arc, LazyLock, Mutex},
    time::Instant,
};

use gauge::{Gauge, Resource};
use pace::Pace;
use process_files::{ProcessFiles, ProcessLimits};
use regex::bytes::Regex;
use rustix::process::Pid;
use temporary_files::TemporaryFiles;

use crate::{config::Config, skill::Skill};

/// The budget of threads. No setting limits them, but a container usually does, for all its processes together.
const THREAD_BUDGET: u64 = 256;
/// The budget of files and directories in a worker's temporary directory.
const TEMPORARY_FILE_BUDGET: u64 = 20_000;
/// A temporary directory with more entries than this is measured off the async threads.
const MAX_ENTRIES_IN_PLACE: u64 = 64;

/// Matches the errors with which Python and Node say that their process has reached a limit.
static EXHAUSTION: LazyLock<Regex> = LazyLock::new(|| {
    let memory = "MemoryError|Cannot allocate memory|allocation failed|ENOMEM";
    Regex::new(&format!("{memory}|start (new|another) thread|Too many open files|EMFILE|No space left|ENOSPC")).unwrap()
});

/// What a worker's usage means for its pool.
#[derive(Debug, Clone, Copy)]
pub struct Fitness {
    /// Whether the worker should get no more calls.
    pub is_worn_out: bool,
    /// How many calls at once fit in the worker, if each adds as much as its recent calls did.
    pub safe_calls: usize,
    /// The same, if the calls that are still running have yet to add their part.
    pub safe_calls_at_worst: usize,
    /// The same for a worker that has just started. It is known only once this one has grown after its warm-up.
    pub safe_calls_when_new: Option<usize>,
}

impl Fitness {
    pub const UNLIMITED: Self =
        Self { is_worn_out: false, safe_calls: usize::MAX, safe_calls_at_worst: usize::MAX, safe_calls_when_new: None };
}

/// The worker to watch, which has just imported its skill.
pub struct WatchedWorker<'a> {
    pub skill: &'a Skill,
    pub project: &'a str,
    pub pid: Option<Pid>,
    pub temporary_dir: PathBuf,
    /// The size at which Node gives up on its heap, which can be less than `sandbox.memory`.
    pub heap_limit: Option<u64>,
}

pub struct UsageWatch {
    skill: String,
    project: String,
    temporary_dir: PathBuf,
    state: Mutex<UsageState>,
}

struct UsageState {
    /// Absent on a system with no `/proc`, where only the temporary files are measured.
    process: Option<ProcessFiles>,
    /// One for each `Resource`, in their order.
    gauges: [Gauge; 5],
    calls_ended: u64,
    running_calls: usize,
    most_running_calls: usize,
    /// How many more calls have to end before the warm-up is over.
    warm_up_calls: usize,
    /// When each call started that is too young to count among `recent_calls`.
    young_calls: VecDeque<Instant>,
    /// The calls that have had the time to make the worker grow, with the fading weights of a gauge's recent growth.
    recent_calls: f64,
    /// The calls that have ended, with the same weights.
    recent_ended_calls: f64,
    /// When the temporary directory may be measured next. It is absent while that is under way.
    temporary_pace: Option<Pace>,
    /// Whether a call of a warm-up has ended since the temporary directory was last measured.
    has_unmeasured_warm_up: bool,
    is_worn_out: bool,
}

impl UsageWatch {
    pub fn start(worker: WatchedWorker, config: &Config) -> Arc<Self> {
        let WatchedWorker { skill, project, pid, temporary_dir, heap_limit } = worker;
        let (settings, limits) = (&config.sandbox, pid.map(ProcessLimits::read).unwrap_or_default());
        let mut process = pid.and_then(|pid| ProcessFiles::open(pid).ok());
        let usage = process.as_mut().and_then(|files| files.measure(true).ok()).unwrap_or_default();
        // With the sandbox off its settings limit nothing, but they still say how much a leak may cost.
        let memory_budget = settings.memory.as_u64().min(heap_limit.unwrap_or(u64::MAX));
        // Each call of a shared worker may be using threads of a pool, which need not have started in the warm-up.
        let thread_budget = THREAD_BUDGET + 2 * (skill.worker_places() as u64 - 1);
        let gauges = [
            Gauge::new(Resource::Memory, usage.memory, memory_budget, limits.memory),
            Gauge::new(Resource::Threads, usage.threads, thread_budget, None),
            Gauge::new(Resource::Descriptors, usage.descriptors, settings.open_files, limits.descriptors),
            Gauge::new(Resource::TemporaryBytes, 0, settings.file_size.as_u64(), None),
            Gauge::new(Resource::TemporaryFiles, 0, TEMPORARY_FILE_BUDGET, None),
        ];
        let state = Mutex::new(UsageState {
            process,
            gauges,
            calls_ended: 0,
            running_calls: 0,
            most_running_calls: 0,
            warm_up_calls: 0,
            young_calls: VecDeque::new(),
            recent_calls: 0.0,
            recent_ended_calls: 0.0,
            temporary_pace: Some(Pace::default()),
            has_unmeasured_warm_up: false,
            is_worn_out: false,
        });
        Arc::new(Self { skill: skill.name.clone(), project: project.into(), temporary_dir, state })
    }

    pub fn call_started(&self, now: Instant) {
        let mut state = self.state.lock().unwrap();
        state.running_calls += 1;
        state.young_calls.push_back(now);
        if state.running_calls > state.most_running_calls {
            (state.most_running_calls, state.warm_up_calls) = (state.running_calls, state.running_calls);
        }
    }

    /// Measures the worker. `error_report` is what it sent if the call raised an exception.
    pub fn call_ended(self: &Arc<Self>, started_at: Instant, error_report: Option<&[u8]>) {
        let state = &mut *self.state.lock().unwrap();
        let is_warm_up = state.count_ended_call(started_at);
        if let Some(Ok(usage)) = state.process.as_mut().map(|files| files.measure(is_warm_up)) {
            state.gauge(Resource::Memory).record(usage.memory, is_warm_up);
            state.gauge(Resource::Threads).record(usage.threads, is_warm_up);
            state.gauge(Resource::Descriptors).record(usage.descriptors, is_warm_up);
        }
        self.measure_temporary_files_if_due(state);
        self.judge(state, error_report);
    }

    pub fn fitness(&self) -> Fitness {
        let state = self.state.lock().unwrap();
        let (gauges, calls, is_worn_out) = (state.gauges.iter(), state.recent_calls, state.is_worn_out);
        let safe_calls = |calls| state.gauges.iter().filter_map(|it| it.safe_calls(calls)).min().unwrap_or(usize::MAX);
        let over_life = state.gauges.iter().filter_map(|gauge| gauge.safe_calls_over_life(state.calls_ended));
        Fitness {
            is_worn_out,
            safe_calls: safe_calls(calls),
            safe_calls_at_worst: over_life.fold(safe_calls(calls.min(state.recent_ended_calls)), usize::min),
            safe_calls_when_new: gauges.filter_map(|gauge| gauge.safe_calls_when_new(calls, is_worn_out)).min(),
        }
    }

    fn measure_temporary_files_if_due(self: &Arc<Self>, state: &mut UsageState) {
        let Some(mut pace) = state.temporary_pace.take_if(|pace| pace.is_due()) else { return };
        let is_warm_up = std::mem::take(&mut state.has_unmeasured_warm_up);
        let found = pace.run(|| TemporaryFiles::measure(&self.temporary_dir, MAX_ENTRIES_IN_PLACE));
        if found.files < MAX_ENTRIES_IN_PLACE {
            return state.record_temporary_files(found, is_warm_up, pace);
        }
        let watch = self.clone();
        tokio::task::spawn_blocking(move || {
            let found = pace.run(|| TemporaryFiles::measure(&watch.temporary_dir, u64::MAX));
            let state = &mut *watch.state.lock().unwrap();
            state.record_temporary_files(found, is_warm_up, pace);
            watch.judge(state, None);
        });
    }

    /// Decides whether the worker is worn out, and logs why the first time that it is.
    fn judge(&self, state: &mut UsageState, error_report: Option<&[u8]>) {
        if state.is_worn_out {
            return;
        }
        // A call can need more than the half that is kept free. A new worker may have that, and this one never will.
        let exhausted = || {
            let gauge = state.gauges.iter().find(|gauge| gauge.has_grown_notably())?;
            EXHAUSTION.is_match(error_report?).then_some((gauge, "a call has reached a limit"))
        };
        let leaking = state.gauges.iter().find(|gauge| gauge.is_past_ceiling());
        let Some((gauge, why)) =
            leaking.map(|gauge| (gauge, "its calls leave more and more behind")).or_else(exhausted)
        else {
            return;
        };
        let (resource, usage) = (gauge.resource.name(), gauge.to_string());
        let (skill, project, calls) = (&self.skill, &self.project, state.calls_ended);
        tracing::warn!(skill, project, resource, usage, calls, "replacing a worker, because {why}");
        state.is_worn_out = true;
    }
}

impl UsageState {
    fn gauge(&mut self, resource: Resource) -> &mut Gauge {
        &mut self.gauges[resource as usize]
    }

    /// Returns whether the call belonged to a warm-up.
    fn count_ended_call(&mut self, started_at: Instant) -> bool {
        // The past fades by about half with each round of calls, however many calls the worker runs in one round.
        let kept = 1.0 - 0.5 / self.most_running_calls as f64;
        // A call that has only just been sent has added nothing yet, and would make the growth per call seem small.
        let old_enough = started_at + started_at.elapsed() / 2;
        let matured = self.young_calls.iter().take_while(|started_at| **started_at <= old_enough).count();
        self.young_calls.drain(..matured);
        self.recent_calls = self.recent_calls * kept + matured as f64;
        self.recent_ended_calls = self.recent_ended_calls * kept + 1.0;
        self.gauges.iter_mut().for_each(|gauge| gauge.fade(kept));
        let is_warm_up = self.warm_up_calls > 0;
        self.has_unmeasured_warm_up |= is_warm_up;
        self.warm_up_calls -= usize::from(is_warm_up);
        self.running_calls -= 1;
        self.calls_ended += 1;
        is_warm_up
    }

    fn record_temporary_files(&mut self, found: TemporaryFiles, is_warm_up: bool, pace: Pace) {
        let TemporaryFiles { bytes, files, free } = found;
        for (resource, used, free) in
            [(Resource::TemporaryBytes, bytes, free.bytes), (Resource::TemporaryFiles, files, free.files)]
        {
            let gauge = self.gauge(resource);
            gauge.limit = used.checked_add(free);
            gauge.record(used, is_warm_up);
        }
        self.temporary_pace = Some(pace);
    }
}
