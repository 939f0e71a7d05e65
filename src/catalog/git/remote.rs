//! Talks to a remote through the git program, which never prompts and never gets the URL as an argument.

use std::{env, path::Path};

use tokio::process::Command;
use url::Url;

use crate::{client, program};

const REMOTE_NAME: &str = "skillgate-source";
const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;
/// Keeps a password out of the arguments of git's own children, which anyone on the machine can read.
const CREDENTIAL_HELPER: &str = r#"!f() { printf 'username=%s\npassword=%s\n' "$SOURCE_USER" "$SOURCE_PASSWORD"; }; f"#;
/// These are removed from git's environment, because they would point it at another repository.
const REPOSITORY_VARIABLES: [&str; 5] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR"];

pub struct GitRemote {
    /// These are added to the gateway's own environment, which may hold the operator's SSH agent, proxy and
    /// credential helpers.
    variables: Vec<(String, String)>,
}

impl GitRemote {
    pub fn new(address: &str) -> Self {
        let owned = |pairs: &[(&str, &str)]| -> Vec<(String, String)> {
            pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
        };
        let mut variables = owned(&[
            ("GIT_TERMINAL_PROMPT", "0"),
            ("GIT_ASKPASS", ""),
            ("GCM_INTERACTIVE", "never"),
            ("SSH_ASKPASS", "false"),
            ("SSH_ASKPASS_REQUIRE", "force"),
            ("GIT_ALLOW_PROTOCOL", "file:git:http:https:ssh"),
        ]);
        let mut settings = owned(&[
            ("core.hooksPath", "/dev/null"),
            ("core.autocrlf", "false"),
            ("maintenance.auto", "false"),
            ("http.lowSpeedLimit", "1"),
            ("http.lowSpeedTime", "60"),
        ]);

        let mut address = address.to_owned();
        if let Ok(mut url) = Url::parse(&address)
            && client::is_web_url(&url)
            && let Some((user, password)) = program::credentials(&url)
        {
            let helper = format!("credential.{}.helper", url.origin().ascii_serialization());
            // The empty value drops the operator's helpers, which would store the password.
            settings.extend(owned(&[(&helper, ""), (&helper, CREDENTIAL_HELPER)]));
            variables.extend(owned(&[("SOURCE_USER", &user), ("SOURCE_PASSWORD", &password)]));
            _ = (url.set_username(""), url.set_password(None));
            address = url.into();
        }
        settings.push((format!("remote.{REMOTE_NAME}.url"), address));

        let inherited = env::var("GIT_CONFIG_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0usize);
        variables.push(("GIT_CONFIG_COUNT".into(), (inherited + settings.len()).to_string()));
        for (index, (key, value)) in (inherited..).zip(settings) {
            variables.extend([(format!("GIT_CONFIG_KEY_{index}"), key), (format!("GIT_CONFIG_VALUE_{index}"), value)]);
        }
        Self { variables }
    }

    /// The full name to fetch for a branch, tag or commit, and the commit that it stands for now.
    pub async fn resolve(&self, reference: &str) -> Result<(String, String), String> {
        let is_hex = reference.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_hex && [SHA1_DIGITS, SHA256_DIGITS].contains(&reference.len()) {
            return Ok((reference.to_lowercase(), reference.to_lowercase()));
        }
        let peeled = |name: &str| format!("{name}^{{}}");
        let listed =
            program::run(self.git().args(["ls-remote", "--", REMOTE_NAME, reference, &peeled(reference)])).await?;
        let id_of = |name: &str| {
            listed
                .lines()
                .filter_map(|line| line.split_once('\t'))
                .find(|(_, listed)| *listed == name)
                .map(|(id, _)| id)
        };
        // The prefixes are in git's own order of preference.
        let mut names =
            ["", "refs/", "refs/tags/", "refs/heads/"].into_iter().map(|prefix| format!("{prefix}{reference}"));
        let found = names.find_map(|name| id_of(&peeled(&name)).or(id_of(&name)).map(|id| (name, id.to_owned())));
        found.ok_or_else(|| {
            format!("it has no branch or tag `{reference}`; `ref` takes one of those, or a full commit id")
        })
    }

    /// Writes the files of `name` into `tree`, and returns their commit. `repository` is a temporary directory.
    pub async fn check_out(
        &self,
        name: &str,
        id_digits: usize,
        repository: &Path,
        tree: &Path,
    ) -> Result<String, String> {
        let mut init = self.git();
        init.args(["init", "--quiet", "--bare", "--template="]);
        init.env("GIT_DEFAULT_HASH", if id_digits == SHA256_DIGITS { "sha256" } else { "sha1" });
        program::run(init.arg(repository)).await?;

        let git = || {
            let mut git = self.git();
            git.arg("--git-dir").arg(repository);
            git
        };
        let fetch = ["fetch", "--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules", "--", REMOTE_NAME, name];
        program::run(git().args(fetch)).await?;
        let commit =
            program::run(git().args(["rev-parse", "--verify", "FETCH_HEAD^{commit}"])).await?.trim().to_owned();
        program::run(git().arg("--work-tree").arg(tree).args(["read-tree", "--reset", "-u", &commit])).await?;
        _ = tokio::fs::remove_dir_all(repository).await;
        Ok(commit)
    }

    fn git(&self) -> Command {
        let mut git = Command::new("git");
        let ours =
            env::vars_os().map(|(name, _)| name).filter(|name| name.as_encoded_bytes().starts_with(b"SKILLGATE_"));
        for name in ours.chain(REPOSITORY_VARIABLES.map(Into::into)) {
            git.env_remove(name);
        }
        git.envs(self.variables.iter().map(|(name, value)| (name, value)));
        git
    }
}
