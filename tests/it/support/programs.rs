//! The system's programs, and the packages that some tests install for themselves.

use std::{env, path::PathBuf, process::Command, sync::LazyLock};

use sha2::{Digest, Sha256};

use super::*;

pub fn find(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).chain(["/usr/sbin".into()]).map(|dir| dir.join(name)).find(|file| file.is_file())
}

/// The path of a program without which the test cannot run.
#[track_caller]
pub fn require(name: &str) -> PathBuf {
    let Some(path) = find(name) else { panic!("this test needs `{name}` on PATH") };
    path
}

/// Fails unless Python can put pip in a virtual environment. On Debian, that takes the package `python3-venv`.
#[track_caller]
pub fn require_pip() {
    run(Command::new(python()).args(["-c", "import ensurepip"]));
}

/// The real interpreter, since a version manager's shim is slow.
pub fn python() -> &'static str {
    static PYTHON: LazyLock<String> =
        LazyLock::new(|| run(Command::new("python3").args(["-c", "import sys; print(sys.executable)"])));
    &PYTHON
}

/// The same interpreter with no packages. The start-up hooks of a developer's packages can triple each worker's start.
pub fn bare_python() -> &'static Path {
    static BARE: LazyLock<PathBuf> = LazyLock::new(|| {
        let create = |dir: &Path| _ = run(Command::new(python()).args(["-m", "venv", "--without-pip"]).arg(dir));
        let version = run(Command::new(python()).arg("--version"));
        installed(&format!("{} {version}", python()), create).join("bin/python")
    });
    &BARE
}

/// What a command prints, if it succeeds.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} failed:\n{stdout}\n{stderr}");
    stdout.trim().into()
}

/// A directory that `install` fills once for each `recipe`, and that later runs reuse.
pub fn installed(recipe: &str, install: impl FnOnce(&Path)) -> PathBuf {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(hex::encode(&Sha256::digest(recipe)[..8]));
    let lock = fs::File::create(dir.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !dir.join(".complete").exists() {
        _ = fs::remove_dir_all(&dir);
        fs::create_dir_all(&dir).unwrap();
        install(&dir);
        fs::write(dir.join(".complete"), "").unwrap();
    }
    dir
}

/// A Python with other makers' clients and decoders.
pub fn python_with_clients() -> PathBuf {
    let requirements =
        ["tests/sdks/requirements.txt", "examples/agents/requirements.txt", "examples/frameworks/requirements.txt"];
    let uv = find("uv");
    let files: Vec<_> = requirements.iter().map(|file| Path::new(ROOT).join(file)).collect();
    let recipe: String = files.iter().map(|file| fs::read_to_string(file).unwrap()).chain([python().into()]).collect();
    let dir = installed(&recipe, |dir| {
        run(Command::new(python()).args(["-m", "venv"]).args(uv.as_ref().map(|_| "--without-pip")).arg(dir));
        let mut install = Command::new(uv.clone().unwrap_or(dir.join("bin/python")));
        install.args(uv.is_none().then_some("-m")).args(["pip", "install", "--quiet"]).env("VIRTUAL_ENV", dir);
        run(files.iter().fold(&mut install, |install, file| install.arg("-r").arg(file)));
    });
    dir.join("bin/python")
}

/// Checks each tool that is ready against every provider's SDK and rules, and returns how many there are.
pub fn check_every_tool(gateway: &super::Gateway) -> usize {
    run(client(python_with_clients(), gateway).arg(format!("{ROOT}/tests/sdks/check_every_tool.py"))).parse().unwrap()
}

/// A Node that is new enough to run a TypeScript file as it is, which it does from 22.18 on.
pub fn node_22() -> PathBuf {
    let node = env::var_os("CONFORMANCE_NODE").map(PathBuf::from).or_else(|| find("node"));
    let node = node.filter(|node| run(Command::new(node).args(["-p", "!!process.features.typescript"])) == "true");
    node.expect("there is no Node 22.18 or later on PATH or in CONFORMANCE_NODE")
}

pub fn chromium() -> PathBuf {
    ["chromium", "chromium-browser", "google-chrome"].into_iter().find_map(find).expect("Chromium is not on PATH")
}

/// A directory with the packages of a `package.json`.
pub fn node_packages(package: &str) -> PathBuf {
    let (npm, package) = (require("npm"), fs::read_to_string(Path::new(ROOT).join(package)).unwrap());
    installed(&package, |dir| {
        fs::write(dir.join("package.json"), &package).unwrap();
        run(Command::new(npm).args(["install", "--no-audit", "--no-fund"]).current_dir(dir));
    })
}

/// A client of `gateway`. It reaches nothing but loopback, and leaves nothing in the checkout.
pub fn client(program: impl AsRef<std::ffi::OsStr>, gateway: &super::Gateway) -> Command {
    let mut command = Command::new(program);
    command.env("SKILLGATE_URL", &gateway.url).env_remove("SKILLGATE_KEY").env("PYTHONDONTWRITEBYTECODE", "1");
    command.env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1");
    command
}

/// A client of `gateway` whose OpenAI and Anthropic SDKs ask the scripted model at `model_url`.
pub fn agent(program: impl AsRef<std::ffi::OsStr>, gateway: &super::Gateway, model_url: &str) -> Command {
    let mut command = client(program, gateway);
    command.env("OPENAI_BASE_URL", format!("{model_url}/v1")).env("ANTHROPIC_BASE_URL", model_url);
    command.env("OPENAI_API_KEY", "none").env("ANTHROPIC_API_KEY", "none");
    command
}

/// A file of the example agents.
pub fn example(name: &str) -> PathBuf {
    Path::new(ROOT).join("examples/agents").join(name)
}

/// Has the kernel tell the command and its children that it lacks this system call.
#[cfg(target_os = "linux")]
pub fn without_system_call(command: &mut Command, number: libc::c_long) -> &mut Command {
    use std::os::unix::process::CommandExt;

    let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, number as u32),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // SAFETY: the closure makes two system calls, on memory that it owns.
    unsafe {
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program);
            Ok(())
        })
    }
}

/// Dropping it kills the process.
pub struct Background(pub std::process::Child);

impl Drop for Background {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

/// The gateway under test. `TEST_BINARY` names another than the one that was built with the tests, such as a release.
pub fn skillgate() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
        let named = env::var_os("TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_skillgate").into());
        fs::canonicalize(named).expect("TEST_BINARY must name a file")
    });
    &BINARY
}
