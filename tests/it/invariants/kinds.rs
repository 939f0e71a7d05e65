//! The same three skills, built as each kind of skill. They behave as the tools of `mcp_server.py` do.
//!
//! `up:write` has its effect and returns. `up:wait` has its effect and then waits for the gate. `up:crash` has its
//! effect and then dies, or loses its connection. Given `child`, a local `up:wait` first starts a child, and notes both
//! processes in the file `processes`.

use std::{
    io::Write,
    sync::{Arc, OnceLock},
};

use crate::support::{mcp_server::Remote, *};

const ACTIONS: [&str; 3] = ["write", "wait", "crash"];

/// The default of `amount` is computed, so that the gateway does not fill it in for a call that has none.
const PYTHON: &str = r#"
    import os, subprocess, time
    def _note(file, line):
        with open(f"$OUT/{file}", "a") as lines: lines.write(f"{line}\n")
    def write(amount: float = float(), child: bool = False):
        "Writes."
        _note("effects", "write")
    def wait(amount: float = float(), child: bool = False):
        "Waits."
        if child: _note("processes", f"{os.getpid()}\n{subprocess.Popen(['sleep', f'300.{os.getpid()}']).args[1]}")
        _note("effects", "wait")
        while not os.path.exists("$OUT/gate"): time.sleep(0.01)
    def crash(amount: float = float(), child: bool = False):
        "Crashes."
        _note("effects", "crash")
        os._exit(3)"#;

const JAVASCRIPT: &str = r#"
    import { spawn } from "node:child_process";
    import { appendFileSync, existsSync } from "node:fs";
    const note = (file, line) => appendFileSync(`$OUT/${file}`, `${line}\n`);
    const parameters = { type: "object", properties: { amount: { type: "number" }, child: { type: "boolean" } } };
    export const write = { description: "Writes.", parameters, run: () => note("effects", "write") };
    export const wait = { description: "Waits.", parameters, async run({ child }) {
      if (child) note("processes", `${process.pid}\n${spawn("sleep", [`300.${process.pid}`]).spawnargs[1]}`);
      note("effects", "wait");
      while (!existsSync("$OUT/gate")) await new Promise((resolve) => setTimeout(resolve, 10));
    } };
    export const crash = { description: "Crashes.", parameters, run() { note("effects", "crash"); process.exit(3); } };"#;

const SHELL: &str = r#"
    if grep -q child; then sleep 300.$$ & printf '%s\n' $$ 300.$$ >> $OUT/processes; fi
    echo $1 >> $OUT/effects
    [ $1 = crash ] && kill -9 $$
    while [ $1 = wait ] && [ ! -e $OUT/gate ]; do sleep 0.05; done"#;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Python,
    SharedThread,
    SharedTask,
    Command,
    Http,
    PythonFunction,
    NodeFunction,
    TypeScriptFunction,
    LocalMcp,
    RemoteMcp,
    OpenApi,
    Prompt,
}

/// A site with the three skills, and the servers behind them.
pub struct Fixture {
    pub site: Site,
    /// The file below `skills` that says what `up:write` does.
    pub source: &'static str,
    _service: Option<Server>,
    _remote: Option<Remote>,
}

impl Kind {
    pub fn has_processes(self) -> bool {
        !matches!(self, Self::Http | Self::RemoteMcp | Self::OpenApi | Self::Prompt)
    }

    /// `wait_timeout` is the timeout of `up:wait`.
    pub fn install(self, wait_timeout: &str) -> Fixture {
        let site = Site::new();
        let schema =
            json!({"type": "object", "properties": {"amount": {"type": "number"}, "child": {"type": "boolean"}}});
        let expose =
            format!("expose: {{'{{write,wait,crash}}': {{readonly: false}}, wait: {{timeout: {wait_timeout}}}}}");
        let collection = |from: &str| {
            site.file("up/skill.yaml", &format!("from: {{{from}}}\npermissions: {{write: [$OUT]}}\n{expose}"));
        };
        let separate = |keys_of: &dyn Fn(&str) -> String| {
            for action in ACTIONS {
                let timeout = if action == "wait" { wait_timeout } else { "80s" };
                let keys = format!("name: up:{action}\nparameters: {schema}\ntimeout: {timeout}\n{}", keys_of(action));
                site.manifest(action, &format!("readonly: {}\n{keys}", self == Self::Prompt));
            }
        };
        let python = |keys: &str, run: &str| {
            separate(&|action| {
                site.file(&format!("{action}/actions.py"), PYTHON);
                site.file(&format!("{action}/run.py"), &format!("from actions import {action} as act\n{run}"));
                keys.into()
            });
            "write/actions.py"
        };
        let (service, url) = matches!(self, Self::Http | Self::OpenApi | Self::Prompt).then(|| service(&site)).unzip();
        let (url, mut remote) = (url.unwrap_or_default(), None);
        let tool = json!({"description": "A fixture.", "inputSchema": schema});
        mcp_server::set_tools(&site, ACTIONS.into_iter().map(|action| (action, tool.clone())).collect());

        let source = match self {
            Self::Python => python("", "def run(params): act(**params)"),
            Self::SharedThread => python("calls_per_worker: 8", "def run(params): act(**params)"),
            Self::SharedTask => python(
                "calls_per_worker: 8",
                "import asyncio\nasync def run(params): await asyncio.to_thread(act, **params)",
            ),
            Self::Command => {
                separate(&|action| {
                    site.file(&format!("{action}/act.sh"), SHELL);
                    format!("run: {{command: [sh, act.sh, {action}]}}")
                });
                "write/skill.yaml"
            }
            Self::Http => {
                separate(&|action| format!("run: {{http: {{method: POST, url: '{url}/{action}'}}}}"));
                "write/skill.yaml"
            }
            Self::PythonFunction => {
                site.file("up/actions.py", PYTHON);
                collection("python: actions.py");
                "up/actions.py"
            }
            Self::NodeFunction => {
                site.file("up/actions.mjs", JAVASCRIPT);
                collection("node: actions.mjs");
                "up/actions.mjs"
            }
            Self::TypeScriptFunction => {
                site.file("up/actions.ts", &JAVASCRIPT.replace("(file, line)", "(file: string, line: string)"));
                collection("node: actions.ts");
                "up/actions.ts"
            }
            Self::LocalMcp => {
                mcp_server::local(&site, "legacy", "", &expose);
                "up/server.py"
            }
            Self::RemoteMcp => {
                remote = Some(mcp_server::remote(&site, "legacy", "", &expose));
                "up.yaml"
            }
            Self::OpenApi => {
                let body = json!({"content": {"application/json": {"schema": schema}}});
                let operation = |action| json!({"operationId": action, "summary": "A fixture.", "requestBody": body});
                let paths = Value::from_iter(ACTIONS.map(|it| (format!("/{it}"), json!({"post": operation(it)}))));
                let document = json!({"openapi": "3.1.0", "info": {"title": "Up", "version": "1"}, "paths": paths});
                site.file("up/api.json", &document.to_string())
                    .file("up/skill.yaml", &format!("from: {{openapi: api.json, url: '{url}'}}\n{expose}"));
                "up/api.json"
            }
            Self::Prompt => {
                let model = json!({"name": "small", "provider": "openai", "url": url, "model": "m", "skills": ["*"]});
                site.set(json!({"models": [model]}));
                separate(&|action| {
                    site.file(&format!("{action}/prompt.md"), &format!("/{action}"));
                    "run: {prompt: prompt.md, model: small}".into()
                });
                "write/prompt.md"
            }
        };
        Fixture { site, source, _service: service, _remote: remote }
    }
}

impl Fixture {
    /// A gateway on which the three skills are ready.
    pub fn start(&self) -> Gateway {
        let gateway = self.site.start();
        ACTIONS.iter().for_each(|action| _ = gateway.until(&format!("up:{action}"), "ready"));
        gateway
    }

    /// The effects, without the line that the MCP server adds when its wait ends.
    pub fn effects(&self) -> Vec<String> {
        self.site.effects().into_iter().filter(|line| line != "waited").collect()
    }
}

impl Drop for Fixture {
    /// The service cannot stop while a request waits in it.
    fn drop(&mut self) {
        self.site.open_gate();
    }
}

/// Starts a service that is both a REST API and a model, and returns it with its URL. A request names its action in
/// its path or in its prompt.
fn service(site: &Site) -> (Server, String) {
    let network = Arc::new(OnceLock::<Proxy>::new());
    let (out, own_network) = (site.path("out"), network.clone());
    let server = Server::start(move |request, _| {
        let said = format!("{} {}", request.target, request.body);
        let action = ACTIONS.into_iter().find(|action| said.contains(&format!("/{action}"))).unwrap();
        let mut effects = fs::File::options().create(true).append(true).open(out.join("effects")).unwrap();
        effects.write_all(format!("{action}\n").as_bytes()).unwrap();
        match action {
            "wait" => eventually("the gate opens", || out.join("gate").exists()),
            "crash" => own_network.get().unwrap().cut(),
            _ => {}
        }
        let completion = json!({"choices": [{"message": {"role": "assistant", "content": "Done."}}]});
        respond(200, &[("content-type", "application/json")], completion)
    });
    let port = network.get_or_init(|| Proxy::to(server.url.rsplit(':').next().unwrap().parse().unwrap())).port;
    (server, format!("http://127.0.0.1:{port}"))
}
