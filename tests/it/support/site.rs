//! A directory with skills, settings and a database, on which gateways start.

use std::{
    path::PathBuf,
    process::{Command, Output},
    sync::{Arc, Mutex},
};

use super::{database::TestDatabase, *};

const ADMIN_KEY: &str = "an-admin-key-for-the-tests";

/// What every Python fixture can use. Effects and gates are files outside the gateway.
const PRELUDE: &str = r#"import os, sys, time
OUT = "$OUT"
def effect(line="ran"):
    with open(OUT + "/effects", "a") as effects:
        effects.write(f"{line}\n")
def gate(name="gate"):
    while not os.path.exists(f"{OUT}/{name}"):
        time.sleep(0.01)
"#;

#[derive(Clone)]
pub struct Site(Arc<Parts>);

struct Parts {
    _dir: tempfile::TempDir,
    databases: Mutex<Vec<TestDatabase>>,
    root: PathBuf,
    settings: Mutex<Value>,
    variables: Mutex<Vec<(String, String)>>,
}

impl Site {
    pub fn new() -> Self {
        let dir = tempfile::Builder::new().prefix("skillgate-test-").tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        ["skills", "out"].iter().for_each(|name| fs::create_dir(root.join(name)).unwrap());
        let settings = json!({
            "listen": "127.0.0.1:0",
            "database": {"timeout": "30s", "connections": 4},
            "scan": {"interval": "100ms", "settle": "60ms", "ready_timeout": "80s"},
            "calls": {"retry_delay": "5ms", "timeout": "80s", "queue_timeout": "80s"},
            "routing": {"model": "none", "timeout": "80s"},
            "workers": {"python": programs::bare_python()},
            "sandbox": {"paths": [{"path": root.join("out"), "write": true, "skills": "*"}]},
        });
        let (databases, variables) = Default::default();
        let site = Self(Arc::new(Parts { _dir: dir, databases, root, settings: settings.into(), variables }));
        site.set(json!({"database_url": site.new_postgres_database()})).clone()
    }

    /// In a run on Postgres, the URL of an empty database that lasts as long as the site.
    pub fn new_postgres_database(&self) -> Option<String> {
        let database = TestDatabase::create()?;
        let url = database.url.clone();
        self.0.databases.lock().unwrap().push(database);
        Some(url)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.root.join(name)
    }

    /// Overlays settings, for the gateways that start from now on.
    pub fn set(&self, settings: Value) -> &Self {
        overlay(&mut self.0.settings.lock().unwrap(), settings);
        self
    }

    pub fn env(&self, name: &str, value: &str) -> &Self {
        self.0.variables.lock().unwrap().push((name.into(), value.into()));
        self
    }

    /// Closes the gateway with `ADMIN_KEY`, which its client then sends.
    pub fn closed(&self) -> &Self {
        self.set(json!({"admin_key": ADMIN_KEY}))
    }

    /// Routes with the default model, which all the tests download to one place.
    pub fn with_default_model(&self) -> &Self {
        self.0.settings.lock().unwrap()["routing"].as_object_mut().unwrap().remove("model");
        self.set(json!({"routing": {"cache_dir": concat!(env!("CARGO_TARGET_TMPDIR"), "/models")}}))
    }

    /// Runs the skills on the machine's own Python, with whatever is installed in it, as a user's gateway does.
    pub fn with_system_python(&self) -> &Self {
        self.set(json!({"workers": {"python": programs::python()}}))
    }

    pub fn setting(&self, name: &str) -> Value {
        self.0.settings.lock().unwrap()[name].clone()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        self
    }

    /// Copies the content of one of the repository's directories into one of the site's.
    pub fn copy(&self, from: &str, to: &str) -> &Self {
        programs::run(Command::new("cp").arg("-R").arg(format!("{ROOT}/{from}/.")).arg(self.path(to)));
        self
    }

    /// A file below `skills`, without its indentation and with `$OUT` filled in.
    pub fn file(&self, name: &str, content: &str) -> &Self {
        self.write(&format!("skills/{name}"), dedent(content).replace("$OUT", self.path("out").to_str().unwrap()))
    }

    /// A `skill.yaml` with these keys, and a description and permissions unless it has its own.
    pub fn manifest(&self, dir: &str, keys: &str) -> &Self {
        let defaults = [("description:", " A fixture.\n"), ("permissions:", " {write: [$OUT]}\n")];
        let lacking = defaults.iter().filter(|(key, _)| !keys.lines().any(|line| line.trim().starts_with(key)));
        let lacking: String = lacking.map(|(key, value)| format!("{key}{value}")).collect();
        self.file(&format!("{dir}/skill.yaml"), &(dedent(keys) + &lacking))
    }

    /// A `run.py` whose `run(params, context)` has this body.
    pub fn code(&self, dir: &str, body: &str) -> &Self {
        let body: String = dedent(body).lines().map(|line| format!("    {line}\n")).collect();
        self.file(&format!("{dir}/run.py"), &format!("{PRELUDE}def run(params, context):\n{body}"))
    }

    pub fn python(&self, dir: &str, keys: &str, body: &str) -> &Self {
        self.code(dir, body).manifest(dir, keys)
    }

    /// A read that returns its arguments.
    pub fn echo(&self, dir: &str, keys: &str) -> &Self {
        self.python(dir, &format!("readonly: true\n{}", dedent(keys)), "return params")
    }

    /// A read that runs a shell command.
    pub fn shell(&self, name: &str, keys: &str, line: &str) -> &Self {
        self.manifest(name, &format!("readonly: true\nrun: {}\n{keys}", json!({"command": ["sh", "-c", line]})))
    }

    /// The lines that skills have written with `effect`.
    pub fn effects(&self) -> Vec<String> {
        fs::read_to_string(self.path("out/effects")).unwrap_or_default().lines().map(String::from).collect()
    }

    #[track_caller]
    pub fn await_effects(&self, count: usize) -> Vec<String> {
        eventually(&format!("there are {count} effects"), || self.effects().len() >= count);
        self.effects()
    }

    /// Lets the skills that wait in `gate` go on.
    pub fn open_gate(&self) {
        self.write("out/gate", "");
    }

    /// Overlays settings, and writes them to `skillgate.yaml`, from which the gateways that run take them up.
    pub fn reconfigure(&self, settings: Value) -> &Self {
        let content = self.set(settings).0.settings.lock().unwrap().to_string();
        self.write("skillgate.yaml.new", content);
        fs::rename(self.path("skillgate.yaml.new"), self.path("skillgate.yaml")).unwrap();
        self
    }

    /// The name of a file with the current settings. Later settings get a file of their own, since a gateway that runs
    /// would take up a change of the first.
    fn config_file(&self) -> String {
        let settings = self.0.settings.lock().unwrap();
        let content = settings.to_string();
        let mut names = ["skillgate.yaml".to_owned()].into_iter().chain((2..).map(|n| format!("skillgate-{n}.yaml")));
        let fits = |name: &String| fs::read_to_string(self.path(name)).map_or(true, |written| written == content);
        let name = names.find(fits).unwrap();
        if !self.path(&name).exists() {
            self.write(&name, content);
        }
        name
    }

    /// `skillgate` in this directory, with these settings and none of the developer's.
    pub fn command(&self) -> Command {
        let mut command = Command::new(programs::skillgate());
        for (name, _) in std::env::vars()
            .filter(|(name, _)| ["SKILLGATE_", "OTEL_", "OPENAI_", "ANTHROPIC_"].iter().any(|it| name.starts_with(it)))
        {
            command.env_remove(name);
        }
        command.current_dir(&self.0.root).env("SKILLGATE_CONFIG", self.config_file()).env("NO_PROXY", no_proxy());
        command.envs(self.0.variables.lock().unwrap().iter().cloned());
        command
    }

    /// What the command prints on both outputs, if it succeeded or if it failed.
    pub fn cli(&self, words: &[&str]) -> Result<String, String> {
        let Output { status, stdout, stderr } = self.command().args(words).output().unwrap();
        let printed = String::from_utf8([stdout, stderr].concat()).unwrap();
        if status.success() { Ok(printed) } else { Err(printed) }
    }

    /// A new API key. `rights` are flags of `keys create`.
    pub fn create_key(&self, name: &str, rights: &str) -> String {
        let words: Vec<_> = ["keys", "create", name].into_iter().chain(rights.split(' ')).collect();
        programs::run(self.command().args(words))
    }

    /// A gateway that is ready.
    pub fn start(&self) -> Gateway {
        Gateway::launch(self, &mut self.serve(".skillgate")).ready()
    }

    /// Another one, with a state directory of its own.
    pub fn replica(&self, name: &str) -> Gateway {
        Gateway::launch(self, self.serve(name).env("SKILLGATE_REPLICA", name)).ready()
    }

    pub fn serve(&self, state_dir: &str) -> Command {
        let mut command = self.command();
        command.args(["serve", "--state-dir", state_dir]);
        command
    }

    /// The first column of a statement's rows, which must be text.
    pub fn sql(&self, statement: &str) -> Vec<String> {
        database::sql(&self.database_url(), statement)
    }

    /// SQLite is in the state directory by default, where each replica would have a database of its own.
    pub fn with_shared_database(&self) -> &Self {
        if self.setting("database_url").is_null() {
            self.set(json!({"database_url": format!("sqlite:{}", self.path("shared.db").display())}));
        }
        self
    }

    pub fn database_url(&self) -> String {
        let sqlite = || format!("sqlite:{}", self.path(".skillgate/skillgate.db").display());
        self.setting("database_url").as_str().map_or_else(sqlite, String::from)
    }
}

pub fn no_proxy() -> String {
    format!("127.0.0.1,{}", std::env::var("NO_PROXY").unwrap_or_default())
}

fn overlay(base: &mut Value, layer: Value) {
    match (base, layer) {
        (Value::Object(base), Value::Object(layer)) => {
            layer.into_iter().for_each(|(key, value)| overlay(base.entry(key).or_insert(Value::Null), value));
        }
        (base, layer) => *base = layer,
    }
}

/// A text that starts with a line break loses it, and the indentation of its first line on every line.
fn dedent(text: &str) -> String {
    let (text, indent) = text.strip_prefix('\n').map_or((text, 0), |rest| (rest, rest.len() - rest.trim_start().len()));
    text.trim_end().split('\n').map(|line| format!("{}\n", line.get(indent..).unwrap_or_default())).collect()
}
