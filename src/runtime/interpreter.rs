//! Finds programs, and the real Python and Node behind their names.
//!
//! A name often leads to a version manager's shim, which is slow to start and needs the home directory that a skill's
//! process does not get.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

/// The system's directories on the `PATH` of the processes that the runtime starts.
pub const SYSTEM_PATH: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];

const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

/// Prints Python's executable, its two prefixes and its import path, with NULs between them. It also caches the
/// runners' bytecode, which a confined worker could not write.
///
/// On a full disk the runners may be missing, and older versions of Python keep the part of the bytecode that fitted.
/// They then fail on every import of it, so bytecode that does not load is deleted.
const PYTHON_PROBE: &str = "
import marshal, os, sys
if sys.version_info < (3, 9): sys.exit('it is Python %d.%d, and skills need 3.9 or later' % sys.version_info[:2])
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
HEADER_BYTES = 16
def delete_if_cut(cached):
    try:
        with open(cached, 'rb') as file: bytecode = file.read()[HEADER_BYTES:]
        try: marshal.loads(bytecode)
        except (EOFError, TypeError, ValueError): os.remove(cached)
    except OSError: pass
for name in os.listdir(sys.argv[1]) if os.path.isdir(sys.argv[1]) else []:
    if name.endswith('.py'):
        path = os.path.join(sys.argv[1], name)
        delete_if_cut(cache_from_source(path))
        SourceFileLoader(name[:-3], path).get_code(name[:-3])
        delete_if_cut(cache_from_source(path))
sys.stdout.write('\\0'.join([sys.executable, sys.prefix, sys.base_prefix] + sys.path))
";

/// What an installation keeps under its prefix. Skills may read only these, because the prefix itself may be someone's
/// home or project.
const INSTALLATION_PARTS: [&str; 7] = ["bin", "lib", "lib64", "include", "ssl", "share/zoneinfo", "pyvenv.cfg"];

#[derive(Debug, Clone)]
pub struct Interpreter {
    pub path: PathBuf,
    /// The files and directories that the interpreter reads in order to run, which the sandbox must allow.
    pub files: Vec<PathBuf>,
    /// A text that changes when the interpreter is replaced or upgraded.
    pub identity: String,
}

impl Interpreter {
    pub async fn python(name: &Path, runners: &Path) -> Result<Self> {
        let mut python = Command::new(find_on_gateway_path(name)?);
        let printed = probe(python.args(["-I", "-X", "utf8", "-c", PYTHON_PROBE]).arg(runners)).await?;
        let paths: Vec<_> = printed.split('\0').map(PathBuf::from).collect();
        let [path, prefix, base_prefix, imports @ ..] = &paths[..] else { anyhow::bail!("it does not act as Python") };
        let files = installation_paths(prefix).chain(installation_paths(base_prefix)).chain(imports.to_vec());
        Self::new(path.clone(), files.collect())
    }

    pub async fn node(name: &Path) -> Result<Self> {
        let found = find_on_gateway_path(name)?;
        // Node is asked for its path only behind a shim, because starting it costs 40 ms.
        let path = match unless_shim(&found, "node") {
            Some(path) => path,
            None => probe(Command::new(found).args(["-p", "process.execPath"])).await?.trim_end().into(),
        };
        let files = path.ancestors().nth(2).into_iter().flat_map(installation_paths).collect();
        Self::new(path, files)
    }

    fn new(path: PathBuf, mut files: Vec<PathBuf>) -> Result<Self> {
        let metadata = fs::metadata(&path).with_context(|| format!("cannot read {}", path.display()))?;
        files.push(path.clone());
        files.retain(|file| file.is_absolute() && file.exists());
        Ok(Self { identity: format!("{} {} {}", path.display(), metadata.len(), metadata.mtime()), path, files })
    }
}

/// The real path of the program `name` that was found at `found`, or `None` if that looks like a shim. A shim is a
/// small script, or a link to a version manager with another name.
pub fn unless_shim(found: &Path, name: &str) -> Option<PathBuf> {
    let real = fs::canonicalize(found).ok()?;
    (real.ends_with(name) && fs::metadata(&real).ok()?.len() >= 16 * 1024).then_some(real)
}

fn installation_paths(prefix: &Path) -> impl Iterator<Item = PathBuf> {
    INSTALLATION_PARTS.iter().map(|part| prefix.join(part))
}

fn find_on_gateway_path(name: &Path) -> Result<PathBuf> {
    if name.components().count() > 1 {
        ensure!(name.is_file(), "there is no such file");
        return Ok(std::path::absolute(name)?);
    }
    search(name, gateway_path()).context("it is not on the PATH")
}

/// The directories of the gateway's own `PATH`.
pub fn gateway_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect()
}

/// The first executable file called `name` in `dirs`.
pub fn search(name: &Path, dirs: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| fs::metadata(path).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    dirs.into_iter().map(|dir| dir.join(name)).find(is_program)
}

/// Runs an interpreter briefly, and returns what it printed.
async fn probe(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(PROBE_TIMEOUT, output).await.context("it does not answer")??;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?)
}
