//! Follows a page as its reader would, in one shell and with the default settings. `docs/project/testing.md` has the
//! rules by which a page is written for this.

use std::{
    cell::RefCell,
    collections::HashMap,
    io::Write,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use regex::{Captures, Regex};
use rustix::process::{Pid, Signal, kill_process_group};

use super::page::Page;
use crate::support::*;

/// The shell prints this after each command, and then the command's status.
const END_OF_COMMAND: &str = "\n(the command has ended) ";

/// Dropping it ends the shell and all that it has started.
pub struct Reader {
    site: Site,
    shell: Child,
    /// The free port that stands for each port of the page.
    ports: RefCell<HashMap<String, u16>>,
    /// Where the output of the latest background command starts.
    background_output: usize,
    is_serving: bool,
}

impl Reader {
    pub fn follow(page: &Page) -> Self {
        eprintln!("Following {}", page.name);
        let mut reader = Self::new();
        if page.text.contains("<!-- run in a checkout -->") {
            reader.site.copy("examples", "work/examples").copy("skills", "work/skills");
        }
        let file_name = Regex::new(r"\A(?:#|//) ([\w./-]+\.\w+)\n").unwrap();
        for block in page.blocks() {
            let code = reader.with_free_ports(&block.code);
            if block.language == "console" {
                commands(&code).iter().for_each(|(command, shown)| reader.check(command, shown));
            } else if let Some(name) = file_name.captures(&code) {
                reader.save(&name[1], &code);
            }
        }
        reader
    }

    pub fn gateway(&self) -> Client {
        Client::new(self.with_free_ports("http://127.0.0.1:8080"))
    }

    fn new() -> Self {
        let site = Site::new();
        fs::create_dir(site.path("work")).unwrap();
        let port = free_port();

        let mut shell = Command::new("bash");
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("SKILLGATE_")) {
            shell.env_remove(name);
        }
        let programs = [programs::skillgate().parent().unwrap(), Path::new(programs::python()).parent().unwrap()];
        let path = format!("{}:{}:{}", programs[0].display(), programs[1].display(), std::env::var("PATH").unwrap());
        let address = format!("127.0.0.1:{port}");
        shell.envs([("PATH", &path), ("SKILLGATE_LISTEN", &address), ("SKILLGATE_URL", &format!("http://{address}"))]);
        // A terminal would get the log as text, and a busy machine takes long to install a skill's packages.
        shell.envs([("SKILLGATE_LOG_FORMAT", "text"), ("SKILLGATE_SCAN_READY_TIMEOUT", "80s")]);
        shell.envs(["NO_PROXY", "no_proxy"].map(|name| (name, no_proxy())));
        let output = fs::File::options().create(true).append(true).open(site.path("output")).unwrap();
        shell.current_dir(site.path("work")).stdin(Stdio::piped()).stdout(output.try_clone().unwrap()).stderr(output);
        let shell = shell.process_group(0).spawn().unwrap();
        let ports = RefCell::new(HashMap::from([("8080".into(), port)]));
        Self { site, shell, ports, background_output: 0, is_serving: false }
    }

    fn with_free_ports(&self, text: &str) -> String {
        let port = Regex::new(r"(localhost:|127\.0\.0\.1:|\.server |\.py )(80\d\d)\b").unwrap();
        let mut ports = self.ports.borrow_mut();
        let replace =
            |found: &Captures| format!("{}{}", &found[1], ports.entry(found[2].into()).or_insert_with(free_port));
        port.replace_all(text, replace).into()
    }

    /// Saves a file, and waits for the gateway to take it up. A person would be slower than the gateway.
    fn save(&mut self, name: &str, content: &str) {
        let directory = self.run("pwd").1;
        self.site.write(Path::new(directory.trim()).join(name).to_str().unwrap(), content);
        if self.is_serving {
            let key = self.run(r#"echo "${SKILLGATE_ADMIN_KEY-}""#).1;
            let admin = if key.trim().is_empty() { self.gateway() } else { self.gateway().bearer(key.trim()) };
            // A gateway with no configuration file has none to read again.
            admin.post_raw("/config/reload", "");
            admin.post_raw("/skills/reload", "").ok();
        }
    }

    /// Runs a command, and fails unless it prints what the page shows below it.
    fn check(&mut self, command: &str, shown: &[String]) {
        eprintln!("$ {command}");
        let start = self.output().len();
        if command.starts_with("skillgate serve") {
            self.serve(command.trim_end_matches('&'));
            eventually(&format!("the log has {shown:?}"), || shows(&self.read("gateway.log"), shown));
        } else if command.ends_with('&') {
            self.background_output = start;
            self.run(command);
            eventually(&format!("it prints {shown:?}"), || shows(&self.output()[start..], shown));
        } else {
            let (succeeded, printed) = self.run(command);
            // What `wait` shows is printed by the background command, which may have done so already.
            let printed = if command == "wait" { self.output()[self.background_output..].into() } else { printed };
            assert!(shows(&printed, shown), "{shown:#?}\nin {printed}");
            // A page may show a call or a check that fails.
            let may_fail = ["skillgate call", "skillgate check"].iter().any(|it| command.starts_with(it));
            assert!(succeeded || may_fail && !shown.is_empty(), "it failed: {printed}");
        }
    }

    /// Starts a gateway as if in another terminal, in place of any that is running.
    fn serve(&mut self, command: &str) {
        if self.is_serving {
            let pid = self.run("kill $gateway; echo $gateway").1;
            eventually("the gateway stops", || !is_running(pid.trim()));
        }
        let log = self.site.path("gateway.log");
        let pid = self.run(&format!("{command} >'{}' 2>&1 & gateway=$!; disown; echo $gateway", log.display())).1;
        self.is_serving = true;
        eventually("the gateway listens", || {
            assert!(is_running(pid.trim()), "the gateway ended");
            self.read("gateway.log").contains("listening on")
        });
        eventually("the gateway is ready", || self.gateway().get("/readyz").status == 200);
    }

    /// Whether a command succeeded, and what it printed.
    fn run(&mut self, command: &str) -> (bool, String) {
        let start = self.output().len();
        // The braces keep the command from reading the shell's own input.
        let script = format!("{{ {command}\n}} </dev/null; echo \"{END_OF_COMMAND}$?.\"\n");
        self.shell.stdin.as_ref().unwrap().write_all(script.as_bytes()).unwrap();
        let mut ended = None;
        eventually("the command ends", || {
            let output = self.output();
            let parts = output[start..].split_once(END_OF_COMMAND).filter(|(_, status)| status.contains('.'));
            ended = parts.map(|(printed, status)| (status.starts_with("0."), printed.to_owned()));
            ended.is_some()
        });
        ended.unwrap()
    }

    fn output(&self) -> String {
        self.read("output")
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.site.path(name)).unwrap_or_default()).into()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        _ = kill_process_group(Pid::from_child(&self.shell), Signal::KILL);
        _ = self.shell.wait();
        if thread::panicking() {
            eprintln!("The shell printed:\n{}\nThe gateway's log:\n{}", self.output(), self.read("gateway.log"));
        }
    }
}

/// The commands of a `console` block, each with the lines below it.
fn commands(block: &str) -> Vec<(String, Vec<String>)> {
    let mut commands: Vec<(String, Vec<String>)> = Vec::new();
    for line in block.lines() {
        match (commands.last_mut(), line.strip_prefix("$ ")) {
            (Some((command, shown)), _) if shown.is_empty() && command.ends_with('\\') => {
                *command += &format!("\n{line}");
            }
            (_, Some(command)) => commands.push((command.into(), Vec::new())),
            (Some((_, shown)), None) => shown.push(line.into()),
            (None, None) => panic!("the block does not start with a command: {block}"),
        }
    }
    commands
}

/// Whether the output has these lines in this order. White space does not count, and `...` stands for any text.
fn shows(output: &str, lines: &[String]) -> bool {
    let squeeze = |text: &str| text.split_whitespace().collect::<String>();
    let output = squeeze(output);
    let mut parts = lines.iter().flat_map(|line| line.split("...")).map(squeeze);
    parts.try_fold(output.as_str(), |rest, part| Some(rest.split_once(&part)?.1)).is_some()
}

#[test]
fn output_must_have_the_lines_of_the_page_in_their_order() {
    let printed = "id-1  pending  refund\n  amount: 349\n";
    let has = |lines: &[&str]| shows(printed, &Vec::from_iter(lines.iter().map(|line| line.to_string())));
    assert!(has(&["... pending refund", "amount: 349"]));
    assert!(!has(&["amount: 349", "pending"]) && !has(&["id-1 refund"]) && !has(&["approved"]));
}
