//! Collections in front of `mcp_server.py`, a server that misbehaves on request.

use std::{
    net::TcpStream,
    process::{Command, Stdio},
};

use super::{programs::Background, *};

pub const CODE: &str = include_str!("mcp_server.py");
/// `write` is a declared write, `wait` and `crash` do not say, and the other tools are reads.
pub const EXPOSE: &str = r#"expose: {"*": {}, "{echo,result,re*,ask,announce,pid,environment,big}": {readonly: true}, write: {readonly: false}}"#;

/// Writes the collection `up` for a local server. `mcp` has more keys of that block, and `keys` more of the manifest.
pub fn local<'a>(site: &'a Site, era: &str, mcp: &str, keys: &str) -> &'a Site {
    let from = format!("from: {{mcp: {{command: [python, server.py, $OUT, {era}], {mcp}}}}}");
    site.file("up/server.py", CODE)
        .file("up/skill.yaml", &format!("{from}\npermissions: {{write: [$OUT]}}\n{}", or_expose(keys)))
}

/// Writes the collection `up` for a remote server, and starts that.
pub fn remote(site: &Site, era: &str, mcp: &str, keys: &str) -> Remote {
    let mut remote = Remote { site: site.clone(), era: era.into(), port: free_port(), process: None };
    site.file("up.yaml", &format!("from: {{mcp: {{url: \"{}\", {mcp}}}}}\n{}", remote.url(), or_expose(keys)));
    remote.start();
    remote
}

/// A remote server lasts as long as what this returns.
pub fn either(site: &Site, is_remote: bool, era: &str, mcp: &str, keys: &str) -> Option<Remote> {
    if !is_remote {
        local(site, era, mcp, keys);
    }
    is_remote.then(|| remote(site, era, mcp, keys))
}

fn or_expose(keys: &str) -> String {
    if keys.contains("expose:") { keys.into() } else { format!("{keys}\n{EXPOSE}") }
}

/// The lines that the server has noted in one of its files.
pub fn noted(site: &Site, file: &str) -> Vec<String> {
    fs::read_to_string(site.path("out").join(file)).unwrap_or_default().lines().map(String::from).collect()
}

/// Overrides the server's tools by name.
pub fn set_tools(site: &Site, tools: Value) {
    site.write("out/tools.new", tools.to_string());
    fs::rename(site.path("out/tools.new"), site.path("out/tools.json")).unwrap();
}

pub struct Remote {
    site: Site,
    era: String,
    port: u16,
    process: Option<Background>,
}

impl Remote {
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/mcp", self.port)
    }

    pub fn start(&mut self) {
        let mut command = Command::new(programs::bare_python());
        command.args(["-c", CODE]).arg(self.site.path("out")).args([&self.era, &self.port.to_string()]);
        self.process = Some(Background(command.stderr(Stdio::null()).spawn().unwrap()));
        eventually("the server listens", || TcpStream::connect(("127.0.0.1", self.port)).is_ok());
    }

    pub fn stop(&mut self) {
        self.process = None;
    }
}
