//! The shipped deployment files keep data and secrets.
//!
//! No container engine runs here. The tests read the files, and give real gateways and a real Postgres what they say.

use std::{os::unix::fs::symlink, path::PathBuf, process::Command};

use regex::Regex;

use crate::support::*;

fn yaml(file: &str) -> Value {
    serde_yaml::from_str(&fs::read_to_string(Path::new(ROOT).join(file)).unwrap()).unwrap()
}

#[test]
fn compose_has_no_default_for_any_secret() {
    let compose = yaml("docker-compose.yml");
    let required = Regex::new(r"^\$\{\w+:\?[^}]+\}$").unwrap();
    for (service, name) in
        [("skillgate", "SKILLGATE_ADMIN_KEY"), ("skillgate", "PGPASSWORD"), ("postgres", "POSTGRES_PASSWORD")]
    {
        let written = text(&compose["services"][service]["environment"][name]);
        assert!(required.is_match(written), "{name}: {written}");
    }
}

fn state_dir_of_the_image() -> String {
    let dockerfile = fs::read_to_string(format!("{ROOT}/Dockerfile")).unwrap();
    Regex::new(r"SKILLGATE_STATE_DIR=(\S+)").unwrap().captures(&dockerfile).unwrap()[1].into()
}

/// Starts a gateway whose files are laid out as the Deployment mounts them: claims are shared, and the rest is its own.
fn start_pod(site: &Site, name: &str) -> Gateway {
    let pod = yaml("config/kubernetes/deployment.yaml")["spec"]["template"]["spec"].take();
    let container = &pod["containers"][0];
    let inside = |path: &str| PathBuf::from(format!("{}{path}", site.path(name).display()));
    for mount in items(&container["volumeMounts"]) {
        let volume = items(&pod["volumes"]).iter().find(|volume| volume["name"] == mount["name"]).unwrap();
        let place = inside(text(&mount["mountPath"]));
        fs::create_dir_all(place.parent().unwrap()).unwrap();
        match volume["persistentVolumeClaim"]["claimName"].as_str() {
            Some(claim) => fs::create_dir_all(site.path(claim)).and_then(|()| symlink(site.path(claim), place)),
            None => fs::create_dir_all(place),
        }
        .unwrap();
    }
    let variable = items(&container["env"]).iter().find(|variable| variable["name"] == "SKILLGATE_STATE_DIR");
    let state_dir = variable.map_or_else(state_dir_of_the_image, |variable| text(&variable["value"]).into());
    Gateway::launch(site, &mut site.serve(inside(&state_dir).to_str().unwrap())).ready()
}

#[test]
fn on_kubernetes_every_pod_sees_a_skills_data_and_it_outlives_them() {
    let site = Site::new();
    let body = "
        with open(context['data_dir'] + '/calls', 'a') as calls: calls.write('x')
        return open(context['data_dir'] + '/calls').read()";
    site.python("count", "", body);
    let pods = ["one", "two"].map(|name| start_pod(&site, name));
    assert_eq!(pods.each_ref().map(|pod| pod.run("count").data()), ["x", "xx"]);
    pods.into_iter().for_each(Gateway::stop);
    assert_eq!(start_pod(&site, "three").run("count").data(), "xxx");

    let deployment = yaml("config/kubernetes/deployment.yaml");
    let resources = yaml("config/kubernetes/kustomization.yaml")["resources"].take();
    let resources: Vec<_> =
        items(&resources).iter().map(|it| yaml(&format!("config/kubernetes/{}", text(it)))).collect();
    let claims = each(&deployment["spec"]["template"]["spec"]["volumes"], "/persistentVolumeClaim/claimName");
    for name in items(&claims).iter().filter(|name| !name.is_null()) {
        let claim = resources.iter().find(|resource| resource["metadata"]["name"] == *name).unwrap();
        has!(claim, {"kind": "PersistentVolumeClaim", "spec": {"accessModes": ["ReadWriteMany"]}});
    }
}

#[test]
fn compose_keeps_the_state_directory_on_a_named_volume() {
    let (compose, state_dir) = (yaml("docker-compose.yml"), state_dir_of_the_image());
    let mut mounts =
        items(&compose["services"]["skillgate"]["volumes"]).iter().filter_map(|it| text(it).split_once(':'));
    let (volume, _) = mounts.find(|(_, place)| Path::new(&state_dir).starts_with(place)).unwrap();
    assert!(compose["volumes"].get(volume).is_some());
}

mod postgres {
    use super::*;

    /// It has every character that is special in a URL, in SQL or to a shell.
    const PASSWORD: &str = r#"p@ss/w#rd:?%41 '"\$x;é"#;

    /// A variable of a Compose service, when every variable that the operator sets is `secret`.
    fn compose_variable(service: &str, name: &str, secret: &str) -> String {
        let compose = yaml("docker-compose.yml");
        let written = text(&compose["services"][service]["environment"][name]);
        Regex::new(r"\$\{[^}]*\}").unwrap().replace_all(written, regex::NoExpand(secret)).into()
    }

    /// Compose's Postgres, as the image sets it up before it runs any script.
    struct ComposePostgres {
        server: Postgres,
        superuser: String,
    }

    impl ComposePostgres {
        /// The superuser is the role that `initdb` made, which Postgres treats unlike any other.
        fn start(password: &str) -> Self {
            programs::require("psql");
            let (server, superuser) = (Postgres::start(), compose_variable("postgres", "POSTGRES_USER", password));
            let password = password.replace('\'', "''");
            database::sql(&server.url(), &format!("CREATE DATABASE {superuser}"));
            database::sql(
                &server.url(),
                &format!("UPDATE pg_authid SET rolname = '{superuser}' WHERE rolname = 'postgres'"),
            );
            let url = server.url().replace("postgres@", &format!("{superuser}@"));
            database::sql(&url, &format!("ALTER ROLE {superuser} PASSWORD '{password}'"));
            server.crash();
            fs::write(
                server.dir.path().join("data/pg_hba.conf"),
                "local all all trust\nhost all all all scram-sha-256\n",
            )
            .unwrap();
            server.resume(&format!("-k {}", server.dir.path().display()));
            Self { server, superuser }
        }

        fn psql(&self) -> Command {
            let mut psql = Command::new("psql");
            psql.args(["--no-psqlrc", "--no-password", "--username", &self.superuser]);
            psql.env("PGPORT", self.server.port.to_string()).env("PGHOST", self.server.dir.path());
            psql
        }

        /// Whether the scripts that Compose mounts for the image all succeed.
        fn run_scripts(&self, secret: &str) -> bool {
            let compose = yaml("docker-compose.yml");
            let mounts = items(&compose["services"]["postgres"]["volumes"]).iter().map(text);
            mounts.filter_map(|mount| mount.split_once(":/docker-entrypoint-initdb.d/")).all(|(script, _)| {
                let mut psql = self.psql();
                psql.env("POSTGRES_PASSWORD", compose_variable("postgres", "POSTGRES_PASSWORD", secret));
                psql.arg("--file").arg(Path::new(ROOT).join(script)).output().unwrap().status.success()
            })
        }

        fn admits_superuser_from_the_network(&self, password: &str) -> bool {
            let mut psql = self.psql();
            psql.args(["--host", "127.0.0.1", "--command", "SELECT 1"]).env("PGPASSWORD", password);
            psql.output().unwrap().status.success()
        }

        fn start_gateway(&self, site: &Site, url: &str, password: &str) -> Gateway {
            let url = url.replace("@postgres/", &format!("@127.0.0.1:{}/", self.server.port));
            site.env("SKILLGATE_DATABASE_URL", &url).env("PGPASSWORD", password).start()
        }

        fn start_gateway_as_compose_does(&self, site: &Site, secret: &str) -> Gateway {
            let [url, password] =
                ["SKILLGATE_DATABASE_URL", "PGPASSWORD"].map(|name| compose_variable("skillgate", name, secret));
            self.start_gateway(site, &url, &password)
        }

        fn ask(&self, query: &str) -> String {
            programs::run(self.psql().args(["--tuples-only", "--no-align", "--command", query]))
        }

        fn assert_the_gateway_has_a_plain_role(&self) {
            let powers = "SELECT DISTINCT rolsuper OR rolcreaterole OR rolcreatedb OR rolreplication OR rolbypassrls
                            OR EXISTS (SELECT FROM pg_auth_members WHERE member = r.oid)
                          FROM pg_stat_activity JOIN pg_roles r ON r.oid = usesysid WHERE client_addr IS NOT NULL";
            assert_eq!(self.ask(powers), "f");
        }
    }

    #[test]
    #[ignore = "needs Postgres and psql; run with `cargo test-postgres`"]
    fn compose_gives_the_gateway_a_plain_role_and_the_superuser_no_password() {
        let database = ComposePostgres::start(PASSWORD);
        assert!(database.run_scripts(PASSWORD));
        let gateway = database.start_gateway_as_compose_does(Site::new().echo("echo", ""), PASSWORD);
        gateway.run("echo").data();
        database.assert_the_gateway_has_a_plain_role();
        assert!(!database.admits_superuser_from_the_network(PASSWORD));
    }

    #[test]
    #[ignore = "needs Postgres and psql; run with `cargo test-postgres`"]
    fn the_upgrade_step_keeps_the_records_of_a_compose_volume_and_closes_its_superuser() {
        let database = ComposePostgres::start("skillgate");
        let site = Site::new();
        site.python("pay", "readonly: false", "effect()");
        let released = database.start_gateway(&site, "postgres://skillgate@postgres/skillgate", "skillgate");
        released.key("k").run("pay").data();
        released.stop();
        assert!(database.admits_superuser_from_the_network("skillgate"));

        assert!(!database.run_scripts("skillgate"), "the old default is no secret");
        // The second run changes the password.
        assert!(database.run_scripts("an earlier secret") && database.run_scripts(PASSWORD));
        let gateway = database.start_gateway_as_compose_does(&site, PASSWORD);
        has!(gateway.key("k").run("pay"), {"meta": {"replayed": true}});
        gateway.key("new").run("pay").data();
        assert_eq!(site.effects().len(), 2);
        database.assert_the_gateway_has_a_plain_role();
        assert!(!["skillgate", PASSWORD].iter().any(|password| database.admits_superuser_from_the_network(password)));
        // Later migrations alter these tables, which only their owner may do.
        assert_eq!(database.ask("SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'public'"), "gateway");
    }
}
