//! The gateway recovers by itself once a full disk has room, and leaves no temporary files to fill it.

use rustix::process::Signal;

use crate::support::*;

/// Leaves a file in a directory whose mode keeps even its owner out, and returns the temporary directory.
const LITTER: &str = "
    home = os.environ['TMPDIR']
    os.makedirs(home + '/closed'); open(home + '/closed/file', 'w').close(); os.chmod(home + '/closed', 0)
    return home";

#[test]
fn a_temporary_directory_is_deleted_when_its_process_has_ended() {
    let site = Site::new();
    site.python("worker", "", LITTER).shell("command", "", "touch $TMPDIR/file; echo $TMPDIR");
    site.python("crash", "", "open(os.environ['TMPDIR'] + '/file', 'w'); effect(os.environ['TMPDIR']); os._exit(1)");
    site.file("guide/SKILL.md", "---\ndescription: A guide\n---\nRun the script.");
    site.file("guide/scripts/litter.sh", "touch file $TMPDIR/file; echo $PWD $TMPDIR");
    let settings = json!({"workers": {"idle_timeout": "200ms"}, "sandbox": {"unconfined_scripts": true}});
    let gateway = site.set(settings).start();
    gateway.run("crash").fails(502, "skill_crashed");
    let script = gateway.call("skillgate_run_script", json!({"skill": "guide", "script": "scripts/litter.sh"})).data();
    let mut dirs = site.effects();
    dirs.extend(["worker", "command"].map(|skill| text(&gateway.run(skill).data()).to_owned()));
    dirs.extend(text(&script["stdout"]).split_whitespace().map(String::from));
    assert_eq!(dirs.len(), 5);
    for dir in dirs {
        eventually(&format!("{dir} is deleted"), || !Path::new(&dir).exists());
    }
}

#[test]
fn the_temporary_files_of_a_gateway_are_deleted_when_it_is_gone_and_no_sooner() {
    let site = Site::new();
    site.python("litter", "", LITTER);
    let litter = |gateway: &Gateway| Path::new(text(&gateway.run("litter").data())).join("closed");
    let (killed, stopped) = (site.start(), site.start());
    let (of_killed, of_stopped) = (litter(&killed), litter(&stopped));
    killed.signal(Signal::KILL);
    killed.wait();
    let _next = site.start();
    assert!(!of_killed.exists() && of_stopped.exists());
    stopped.stop();
    assert!(!of_stopped.exists());
}

#[test]
fn bytecode_of_the_runners_that_a_full_disk_has_cut_short_is_written_again() {
    let site = Site::new();
    site.echo("echo", "").start().stop();
    let runners = fs::read_dir(site.path(".skillgate/runners")).unwrap().next().unwrap().unwrap().path();
    let cached: Vec<_> = fs::read_dir(runners.join("__pycache__")).unwrap().map(|file| file.unwrap().path()).collect();
    assert!(!cached.is_empty());
    cached.iter().for_each(|file| fs::write(file, &fs::read(file).unwrap()[..1000]).unwrap());
    assert_eq!(site.start().call("echo", json!({"n": 1})).data(), json!({"n": 1}));
}

#[test]
fn sqlites_log_gives_back_the_room_that_a_burst_has_taken() {
    let site = Site::new();
    let gateway = site.set(json!({"database_url": null})).echo("echo", "").start();
    site.sql("CREATE TABLE burst AS SELECT zeroblob(40000000)");
    eventually("the log has shrunk", || {
        gateway.run("echo").data();
        fs::metadata(site.path(".skillgate/skillgate.db-wal")).unwrap().len() <= 32 << 20
    });
}

#[cfg(target_os = "linux")]
mod system {
    use std::{
        io::{self, Read},
        path::PathBuf,
        process::{Child, Command, Stdio},
    };

    use super::*;

    /// A small file system as a site's state directory. It is mounted in a namespace of its own, which takes no root
    /// and leaves nothing mounted however the test ends.
    struct SmallDisk {
        site: Site,
        /// Keeps the namespace alive until its input closes.
        holder: Child,
    }

    impl SmallDisk {
        fn mount(site: &Site, options: &str) -> Self {
            fs::create_dir(site.closed().path(".skillgate")).unwrap();
            let script = format!("mount -t tmpfs -o {options} tmpfs .skillgate && echo && read -r line");
            let mut unshare = Command::new(programs::require("unshare"));
            unshare.args(["--user", "--map-root-user", "--mount", "sh", "-c", &script]).current_dir(site.path(""));
            let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            holder.stdout.as_mut().unwrap().read_exact(&mut [0]).expect("a tmpfs can be mounted in a user namespace");
            Self { site: site.clone(), holder }
        }

        /// A path on the disk, as the test's own process reaches it.
        fn path(&self, name: &str) -> PathBuf {
            format!("/proc/{}/root{}/{name}", self.holder.id(), self.site.path(".skillgate").display()).into()
        }

        fn serve(&self) -> Command {
            let (serve, mut command) = (self.site.serve(".skillgate"), Command::new(programs::require("nsenter")));
            command.args(["--user", "--mount", "--preserve-credentials", "--target", &self.holder.id().to_string()]);
            command.args(["env", "-C"]).arg(self.site.path("")).arg(serve.get_program()).args(serve.get_args());
            command.envs(serve.get_envs().filter_map(|(name, value)| Some((name, value?))));
            command
        }

        fn start(&self) -> Gateway {
            Gateway::launch(&self.site, &mut self.serve()).ready()
        }

        fn fill_but_for(&self, bytes: u64) {
            let mut filler = fs::File::create(self.path("filler")).unwrap();
            assert_eq!(io::copy(&mut io::repeat(0), &mut filler).unwrap_err().kind(), io::ErrorKind::StorageFull);
            filler.set_len(filler.metadata().unwrap().len() - bytes).unwrap();
        }

        fn free(&self) {
            fs::remove_file(self.path("filler")).unwrap();
        }
    }

    impl Drop for SmallDisk {
        fn drop(&mut self) {
            _ = self.holder.wait();
        }
    }

    /// A site whose database is on another disk, as Postgres is, so that calls go on while the state directory is full.
    fn with_database_elsewhere() -> Site {
        let site = Site::new();
        site.set(json!({"database_url": format!("sqlite:{}", site.path("elsewhere.db").display())})).clone()
    }

    /// Makes a skill's import write this many bytes to its temporary directory.
    fn writes_at_import(site: &Site, name: &str, bytes: usize) {
        let code = format!(
            "import os\nwith open(os.environ['TMPDIR'] + '/f', 'wb') as file: file.write(bytes({bytes}))\n\
             def run(params): return 'ran'"
        );
        site.manifest(name, "readonly: true").file(&format!("{name}/run.py"), &code);
    }

    #[test]
    #[ignore = "needs user namespaces; run with `cargo test-system`"]
    fn calls_and_edits_go_on_once_a_full_disk_has_room() {
        let site = Site::new();
        site.set(json!({"database_url": null})).python("refund", "readonly: false", "effect(); return 1");
        let disk = SmallDisk::mount(&site, "size=16m");
        let gateway = disk.start();
        disk.fill_but_for(0);
        // A small record could still fit in the room that SQLite's log has already.
        let refund = |gateway: &Gateway| gateway.key("k").call("refund", json!({"note": "x".repeat(1_000_000)}));
        refund(&gateway).fails(503, "store_unavailable");
        site.code("refund", "effect(); return 2").echo("added", "");
        says!(gateway.until("refund", "stale")["diagnostics"], "no-snapshot");
        gateway.until("added", "unavailable");

        disk.free();
        let gateway = gateway.ready();
        gateway.until("refund", "ready");
        gateway.until("added", "ready");
        assert_eq!(refund(&gateway).data(), 2);
        assert_eq!(site.effects().len(), 1);
        eventually("the new revisions are recorded", || items(&gateway.skill("refund")["history"]).len() == 2);
    }

    #[test]
    #[ignore = "needs user namespaces; run with `cargo test-system`"]
    fn an_import_and_a_start_that_had_no_room_are_tried_again() {
        let site = with_database_elsewhere();
        writes_at_import(&site, "cold", 100_000);
        let disk = SmallDisk::mount(&site, "size=16m");
        let gateway = disk.start();
        eventually("the import check has left nothing", || {
            fs::read_dir(disk.path("scratch")).unwrap().all(|own| own.unwrap().path().read_dir().unwrap().count() == 0)
        });
        disk.fill_but_for(64 << 10);
        writes_at_import(&site, "added", 100_000);
        says!(gateway.until("added", "unavailable")["diagnostics"], "No space left", "free some room");
        // The pause between two starts does not grow while the disk is to blame.
        for _ in 0..3 {
            says!(gateway.run("cold").fails(503, "skill_unavailable"), "No space left", "Try again in 1 s");
            thread::sleep(Duration::from_millis(1100));
        }
        disk.free();
        gateway.until("added", "ready");
        assert_eq!(["added", "cold"].map(|skill| gateway.run(skill).data()), ["ran", "ran"]);
    }

    #[test]
    #[ignore = "needs user namespaces, and uv or pip; run with `cargo test-system`"]
    fn an_install_that_fills_the_disk_gives_its_room_back_and_is_tried_again() {
        let build = r#"
import zipfile
with zipfile.ZipFile("large-1-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
    wheel.writestr("large.py", "TEXT = '" + "x" * 30_000_000 + "'")
    wheel.writestr("large-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: large\nVersion: 1\n")
    wheel.writestr("large-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    wheel.writestr("large-1.dist-info/RECORD", "")
"#;
        let site = with_database_elsewhere();
        site.write("wheels/README", "").with_system_python().set(json!({"dependencies": {"wheelhouse": "wheels"}}));
        programs::run(Command::new(programs::python()).args(["-c", build]).current_dir(site.path("wheels")));
        let disk = SmallDisk::mount(&site, "size=200m");
        let gateway = disk.start();
        // With uv there is room for the package and its copy in the cache, but not for all of its bytecode.
        disk.fill_but_for(if programs::find("uv").is_some() { 75_000_000 } else { 45_000_000 });
        site.file("user/requirements.txt", "large").python("user", "", "import large; return len(large.TEXT)");
        says!(gateway.until("user", "unavailable")["diagnostics"], "install-failed", "free some room");
        disk.free();
        gateway.until("user", "ready");
        assert_eq!(gateway.run("user").data(), 30_000_000);
    }

    #[test]
    #[ignore = "needs user namespaces and git; run with `cargo test-system`"]
    fn a_pull_that_had_no_room_leaves_nothing_and_does_not_wait_for_its_interval() {
        let site = with_database_elsewhere();
        site.write("repo/v.yaml", "description: d\nrun: {command: [echo, '1']}").write("repo/big", vec![1; 4_000_000]);
        for words in ["init -q -b live", "add .", "-c user.name=t -c user.email=t@example.com commit -qm v"] {
            programs::run(Command::new(programs::require("git")).args(words.split(' ')).current_dir(site.path("repo")));
        }
        let url = format!("file://{}", site.path("repo").display());
        let disk =
            SmallDisk::mount(site.set(json!({"git": [{"url": url, "ref": "live", "interval": "1h"}]})), "size=16m");
        disk.fill_but_for(2_000_000);
        let gateway = disk.start();
        eventually("the failed pull is shown", || {
            gateway.get("/skills")["problems"].to_string().contains("cannot pull")
        });
        fs::write(disk.path("still fits"), vec![0; 1_000_000]).unwrap();
        disk.free();
        gateway.until("v", "ready");
        assert_eq!(gateway.run("v").data(), 1);
    }

    #[test]
    #[ignore = "needs user namespaces; run with `cargo test-system`"]
    fn vectors_that_did_not_fit_in_the_cache_do_not_spoil_the_later_ones() {
        let site = with_database_elsewhere();
        let disk = SmallDisk::mount(&site, "size=16m");
        let filler = disk.path("filler");
        // The first skill has one text. The disk gets room between the first and the second text of the next skill.
        let endpoint = Server::start(move |_, earlier_requests| {
            if earlier_requests == 2 {
                fs::remove_file(&filler).unwrap();
            }
            respond(200, &[], json!({"data": [{"index": 0, "embedding": vec![0.1; 3000]}]}))
        });
        let routing = json!({"model": "m", "endpoint": endpoint.url, "preload": true, "batch": 1});
        site.set(json!({"routing": routing})).shell("first", "", "true");
        let await_embedded = |gateway: &Gateway, skills: usize| {
            eventually("the skills are embedded", || gateway.events().iter().any(|event| event["skills"] == skills));
        };
        let gateway = disk.start();
        await_embedded(&gateway, 1);
        disk.fill_but_for(12 << 10);
        site.shell("second", "applicable_scenes: [one, two, three]", "true");
        await_embedded(&gateway, 2);
        gateway.stop();
        assert_eq!(endpoint.requests().len(), 5);
        await_embedded(&disk.start(), 2);
        assert_eq!(endpoint.requests().len(), 6, "only the text that did not fit is embedded again");
    }

    #[test]
    #[ignore = "needs user namespaces; run with `cargo test-system`"]
    fn a_worker_is_replaced_before_its_temporary_files_fill_a_small_disk() {
        let site = Site::new();
        let body = "with open(f\"{os.environ['TMPDIR']}/{time.time_ns()}\", 'wb') as file: file.write(bytes(2_000_000))
time.sleep(0.01)";
        site.set(json!({"database_url": null})).python("litter", "", body);
        let disk = SmallDisk::mount(&site, "size=64m");
        let gateway = disk.start();
        (0..80).for_each(|_| _ = gateway.run("litter").data());
    }

    #[test]
    #[ignore = "needs user namespaces; run with `cargo test-system`"]
    fn a_gateway_starts_on_a_disk_that_a_killed_one_has_left_full() {
        let site = Site::new();
        let fill = "os.system('cat /dev/zero > $TMPDIR/all'); effect(); gate()";
        site.set(json!({"database_url": null})).python("fill", "", fill).echo("echo", "");
        let disk = SmallDisk::mount(&site, "size=16m");
        let gateway = disk.start();
        gateway.start("fill", json!({}));
        site.await_effects(1);
        gateway.signal(Signal::KILL);
        gateway.wait();
        assert_eq!(disk.start().run("echo").data(), json!({}));
    }

    /// The amounts make the first start run out in the database, in the runners, in their bytecode and in the snapshot.
    #[test]
    #[ignore = "needs user namespaces; run with `cargo test-system`"]
    fn a_first_start_with_too_little_room_spoils_nothing() {
        let sites = [(0..400).step_by(80), (0..180).step_by(12)].into_iter().zip([true, false]);
        for (kilobytes, has_database) in sites.flat_map(|(all, has_database)| all.map(move |it| (it, has_database))) {
            let site = with_database_elsewhere();
            if has_database {
                site.set(json!({"database_url": null}));
            }
            let disk = SmallDisk::mount(site.echo("echo", ""), "size=8m");
            disk.fill_but_for(kilobytes << 10);
            let log = site.path("first.log");
            let mut first = disk.serve().stderr(fs::File::create(&log).unwrap()).spawn().unwrap();
            eventually("it has started or given up", || {
                first.try_wait().unwrap().is_some() || fs::read_to_string(&log).unwrap().contains("skills are loaded")
            });
            _ = first.kill();
            first.wait().unwrap();
            disk.free();
            assert_eq!(disk.start().run("echo").data(), json!({}), "after a start with {kilobytes} KB");
        }
    }
}
