//! The operator's settings for uv, pip and npm, from the gateway's variables and from those tools' own files.
//!
//! The operator cannot be expected to know whether uv or pip will run, so each gets the other's settings too.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::ini;
use crate::config::Config;

/// The gateway's variables that every installer inherits, in upper or lower case.
const INHERITED: [&str; 12] = [
    "PATH",
    "HOME",
    "LANG",
    "LD_LIBRARY_PATH",
    "NETRC",
    "XDG_CONFIG_HOME",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
];
// The installers of each ecosystem also inherit the variables that start with these.
const PYTHON_PREFIXES: [&str; 6] = ["PIP_", "UV_", "PYENV_", "GIT_SSL_", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];
const NODE_PREFIXES: [&str; 4] = ["NPM_CONFIG_", "GIT_SSL_", "NODE_EXTRA_CA_CERTS", "CURL_CA_BUNDLE"];
/// Variables that start with these are never passed on. They would make an installer write outside the environment, or
/// have nothing to do with installing.
const WITHHELD_PREFIXES: [&str; 10] = [
    "PIP_TARGET",
    "PIP_PREFIX",
    "PIP_ROOT",
    "PIP_LOG",
    "PIP_SRC",
    "PIP_CACHE_DIR",
    "UV_CACHE_DIR",
    "UV_PUBLISH_",
    "UV_SYSTEM_PYTHON",
    "NPM_CONFIG_LOGS_DIR",
];

/// The variables that say where Python packages come from.
pub const SOURCE_VARIABLES: [&str; 9] = [
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "PIP_FIND_LINKS",
    "PIP_NO_INDEX",
    "UV_INDEX",
    "UV_INDEX_URL",
    "UV_DEFAULT_INDEX",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
];
/// Pairs each variable of pip with those of uv that mean the same.
const EQUIVALENTS: [(&str, &[&str]); 8] = [
    ("PIP_INDEX_URL", &["UV_DEFAULT_INDEX", "UV_INDEX_URL"]),
    ("PIP_EXTRA_INDEX_URL", &["UV_EXTRA_INDEX_URL", "UV_INDEX"]),
    ("PIP_FIND_LINKS", &["UV_FIND_LINKS"]),
    ("PIP_TRUSTED_HOST", &["UV_INSECURE_HOST"]),
    ("PIP_CONSTRAINT", &["UV_CONSTRAINT"]),
    ("PIP_BUILD_CONSTRAINT", &["UV_BUILD_CONSTRAINT"]),
    ("PIP_CLIENT_CERT", &["SSL_CLIENT_CERT"]),
    ("PIP_CERT", &["SSL_CERT_FILE"]),
];

#[derive(Default)]
pub struct InstallerSettings {
    /// The environment variables that the installer runs with.
    pub variables: BTreeMap<String, String>,
    /// The configuration files that the installer reads for itself.
    pub files: Vec<ConfigFile>,
}

pub struct ConfigFile {
    pub path: PathBuf,
    /// Where the installer looks for it within a home directory, if it is the user's own file.
    pub in_home: Option<&'static str>,
    /// The file's keys and values, without their sections.
    pub entries: Vec<(String, String)>,
}

impl InstallerSettings {
    /// Gathers the settings for uv and pip. An index or a wheelhouse in the gateway's `dependencies` settings replaces
    /// the package sources in the variables. This blocks.
    pub fn for_python(config: &Config) -> Result<Self, String> {
        let mut settings = Self::inherit(config, &PYTHON_PREFIXES);
        settings.pip_files_to_variables()?;
        let user = settings.config_home().map(|dir| (dir.join("uv/uv.toml"), Some(".config/uv/uv.toml")));
        let others = settings.get("UV_CONFIG_FILE").into_iter().chain(["/etc/uv/uv.toml", "/etc/xdg/uv/uv.toml"]);
        let files: Vec<_> = user.into_iter().chain(others.map(|path| (path.into(), None))).collect();
        settings.read_files(files, toml_entries);

        let configured = &config.dependencies;
        if configured.python_index.is_some() || configured.wheelhouse.is_some() {
            settings.variables.retain(|name, _| !SOURCE_VARIABLES.contains(&name.as_str()));
        }
        if let Some(index) = &configured.python_index {
            // The URL may hold a password, so it is not passed as an argument, which anyone on the machine can read.
            ["PIP_INDEX_URL", "UV_DEFAULT_INDEX"].iter().for_each(|name| settings.set(name, index.expose().trim()));
        }
        if let Some(proxy) = settings.variables.remove("PIP_PROXY") {
            ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy"].iter().for_each(|it| settings.set(it, &proxy));
        }
        for name in ["PIP_FIND_LINKS", "PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"] {
            let resolved = settings.list(name).iter().map(|item| settings.make_absolute(item)).collect();
            settings.set_list(name, resolved);
        }
        Ok(settings)
    }

    /// Gathers the settings for npm. `node` is the interpreter's path. This blocks.
    pub fn for_node(config: &Config, node: &Path) -> Self {
        let mut settings = Self::inherit(config, &NODE_PREFIXES);
        let user = match settings.npm_variable("userconfig") {
            Some(path) => Some((path.into(), None)),
            None => settings.get("HOME").map(|home| (Path::new(home).join(".npmrc"), Some(".npmrc"))),
        };
        // Given `--prefix`, npm would look for its global file there, among the skill's own files.
        let prefix =
            settings.npm_variable("prefix").map(Path::new).or(node.ancestors().nth(2)).unwrap_or(Path::new("/"));
        let usual = Some(prefix.join("etc/npmrc")).filter(|file| file.exists()).unwrap_or("/etc/npmrc".into());
        let global = settings.npm_variable("globalconfig").map_or(usual, PathBuf::from);
        settings.set("NPM_CONFIG_GLOBALCONFIG", &global.to_string_lossy());
        // Each line is parsed alone, because npm's values never continue on a second line.
        let entries = |text: &str| {
            text.lines().flat_map(|line| ini::parse(line, &['='])).map(|entry| (entry.key, entry.value)).collect()
        };
        settings.read_files(user.into_iter().chain([(global, None)]), entries);
        settings
    }

    /// Starts from the gateway's own variables, except those that are empty or that hold one of its secrets.
    fn inherit(config: &Config, prefixes: &[&str]) -> Self {
        let is_secret = |name: &str| config.confidential_variables().any(|it| it == name);
        let is_passed = |name: String| {
            INHERITED.contains(&&*name)
                || starts_with_any(&name, prefixes) && !starts_with_any(&name, &WITHHELD_PREFIXES)
        };
        let all =
            env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let passed =
            all.filter(|(name, value)| is_passed(name.to_uppercase()) && !is_secret(name) && !value.is_empty());
        Self { variables: passed.collect(), files: Vec::new() }
    }

    /// Turns pip's files into its variables, so that uv can be given them and build code need not read them.
    fn pip_files_to_variables(&mut self) -> Result<(), String> {
        let chosen = self.variables.insert("PIP_CONFIG_FILE".into(), "/dev/null".into()).map(PathBuf::from);
        if chosen.as_deref() == Some(Path::new("/dev/null")) {
            return Ok(());
        }
        let mut files = vec![PathBuf::from("/etc/xdg/pip/pip.conf"), "/etc/pip.conf".into()];
        match chosen.filter(|file| file.exists()) {
            Some(chosen) => files.push(chosen),
            None => {
                let home = self.get("HOME").map(Path::new);
                let in_home = [".pip/pip.conf", "Library/Application Support/pip/pip.conf"];
                files.extend(home.iter().flat_map(|home| in_home.map(|file| home.join(file))));
                files.extend(self.config_home().map(|dir| dir.join("pip/pip.conf")));
            }
        }
        let mut entries = Vec::new();
        for file in files.iter().filter(|file| file.exists()) {
            let text = read_text(file).map_err(|error| format!("cannot read {}: {error}", file.display()))?;
            entries.extend(ini::parse(&text, &['=', ':']));
        }
        // A variable wins over `[install]`, which wins over `[global]`. Within each, the later file wins.
        for section in ["install", "global"] {
            for entry in entries.iter().rev().filter(|entry| entry.section == section && !entry.value.is_empty()) {
                let name = format!("PIP_{}", entry.key.trim_start_matches('-').to_uppercase().replace('-', "_"));
                if !starts_with_any(&name, &WITHHELD_PREFIXES) {
                    self.variables.entry(name).or_insert_with(|| entry.value.clone());
                }
            }
        }
        Ok(())
    }

    fn read_files(
        &mut self,
        files: impl IntoIterator<Item = (PathBuf, Option<&'static str>)>,
        parse: fn(&str) -> Vec<(String, String)>,
    ) {
        let read =
            |(path, in_home): (PathBuf, _)| Some(ConfigFile { entries: parse(&read_text(&path).ok()?), path, in_home });
        self.files.extend(files.into_iter().filter_map(read));
    }

    /// Gives uv the settings of pip that it has none of its own for. Returns those that it takes only as arguments.
    /// To pip, an index that the skill names wins over the variable, so uv is then not given that variable.
    pub fn adapt_to_uv(&mut self, skill_names_index: bool) -> Vec<String> {
        let file_names_index =
            self.file_entries().any(|(key, value)| key == "index-url" || (key, value) == ("default", "true"));
        for (pip, uv) in EQUIVALENTS {
            let is_overruled = pip == "PIP_INDEX_URL" && (skill_names_index || file_names_index);
            if !is_overruled && uv.iter().all(|name| self.get(name).is_none()) {
                let mut items = self.list(pip);
                // pip passes over a folder of links that does not exist, and uv would fail.
                items.retain(|item| pip != "PIP_FIND_LINKS" || item.contains("://") || Path::new(item).exists());
                self.set_list(uv[0], items);
            }
        }
        let mut arguments = Vec::new();
        for (name, flag) in
            [("PIP_NO_INDEX", "--no-index"), ("PIP_REQUIRE_HASHES", "--require-hashes"), ("PIP_PRE", "--pre")]
        {
            let is_on = |value: &str| ["1", "y", "yes", "t", "true", "on"].contains(&&*value.to_lowercase());
            arguments.extend(self.get(name).filter(|value| is_on(value)).map(|_| flag.to_owned()));
        }
        // The `-c` that every install has would hide UV_CONSTRAINT.
        for (name, flag) in
            [("PIP_ONLY_BINARY", "--only-binary"), ("PIP_NO_BINARY", "--no-binary"), ("UV_CONSTRAINT", "--constraint")]
        {
            arguments.extend(self.list(name).iter().map(|item| format!("{flag}={item}")));
        }
        arguments
    }

    /// Gives pip the variables of uv that it has no setting of its own for.
    pub fn adapt_to_pip(&mut self) {
        for (pip, uv) in EQUIVALENTS {
            if self.get(pip).is_none() {
                let items = uv.iter().filter(|name| name.starts_with("UV_")).flat_map(|name| self.list(name));
                let most = if pip == "PIP_INDEX_URL" { 1 } else { usize::MAX };
                self.set_list(pip, items.map(|item| without_index_name(&item).to_owned()).take(most).collect());
            }
        }
    }

    /// Whether npm's own variables or files choose its registry, for all packages or for a scope.
    pub fn names_npm_registry(&self) -> bool {
        self.npm_variable("registry").is_some()
            || self.file_entries().any(|(key, _)| key.rsplit(':').next() == Some("registry"))
    }

    pub fn file_entries(&self) -> impl Iterator<Item = (&str, &str)> {
        self.files.iter().flat_map(|file| &file.entries).map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.variables.insert(name.into(), value.into());
    }

    /// Splits a variable that holds a list into its items.
    pub fn list(&self, name: &str) -> Vec<String> {
        let separator = separator(name);
        let items = self.get(name).into_iter().flat_map(|value| value.split([separator, '\n']));
        items.map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
    }

    pub fn set_list(&mut self, name: &str, items: Vec<String>) {
        if !items.is_empty() {
            self.set(name, &items.join(&separator(name).to_string()));
        }
    }

    /// Looks up the variable for one of npm's settings, which npm accepts in upper or lower case.
    fn npm_variable(&self, key: &str) -> Option<&str> {
        let wanted = format!("npm_config_{key}");
        self.variables.iter().find(|(name, _)| name.eq_ignore_ascii_case(&wanted)).map(|(_, value)| value.as_str())
    }

    fn config_home(&self) -> Option<PathBuf> {
        self.get("XDG_CONFIG_HOME").map(PathBuf::from).or(self.get("HOME").map(|home| Path::new(home).join(".config")))
    }

    /// Makes `item` absolute if it is a path that exists, because an installer has another working directory and home.
    fn make_absolute(&self, item: &str) -> String {
        let in_home = item.strip_prefix("~/").zip(self.get("HOME")).map(|(rest, home)| Path::new(home).join(rest));
        let path = in_home.unwrap_or(item.into()).canonicalize();
        path.map_or_else(|_| item.into(), |path| path.to_string_lossy().into())
    }
}

/// Returns the URL of an index, which uv also lets be written as `name=URL`.
pub fn without_index_name(item: &str) -> &str {
    item.split_once('=').filter(|(name, _)| !name.contains('/')).map_or(item, |(_, url)| url)
}

fn separator(name: &str) -> char {
    match name {
        "UV_FIND_LINKS" | "PIP_ONLY_BINARY" | "PIP_NO_BINARY" => ',',
        // These hold one value, which may have spaces.
        "PIP_INDEX_URL" | "UV_DEFAULT_INDEX" | "UV_INDEX_URL" => '\n',
        _ => ' ',
    }
}

fn starts_with_any(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

fn read_text(file: &Path) -> std::io::Result<String> {
    Ok(encoding_rs::UTF_8.decode(&fs::read(file)?).0.into())
}

/// Flattens a TOML file into its values, each with its innermost key. A file that is not TOML names no paths or indexes
/// here, and uv itself reports it.
fn toml_entries(text: &str) -> Vec<(String, String)> {
    let (mut pending, mut entries) = (vec![(String::new(), toml::from_str(text).unwrap_or_default())], Vec::new());
    while let Some((key, value)) = pending.pop() {
        match value {
            Value::Object(table) => pending.extend(table),
            Value::Array(items) => pending.extend(items.into_iter().map(|item| (key.clone(), item))),
            Value::String(text) => entries.push((key, text)),
            other => entries.push((key, other.to_string())),
        }
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variables: &[(&str, &str)]) -> InstallerSettings {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        InstallerSettings { variables, files: Vec::new() }
    }

    #[test]
    fn an_installers_own_setting_wins_over_the_other_ones() {
        let mut both = with(&[("PIP_INDEX_URL", "http://pip"), ("UV_INDEX_URL", "http://uv")]);
        both.adapt_to_uv(false);
        both.adapt_to_pip();
        assert_eq!([both.get("UV_DEFAULT_INDEX"), both.get("PIP_INDEX_URL")], [None, Some("http://pip")]);

        let mut in_file = with(&[("PIP_INDEX_URL", "http://pip")]);
        let entries = toml_entries("concurrent-builds = 2\n[[index]]\nurl = 'http://uv'\ndefault = true");
        in_file.files.push(ConfigFile { path: PathBuf::new(), in_home: None, entries });
        in_file.adapt_to_uv(false);
        assert_eq!(in_file.get("UV_DEFAULT_INDEX"), None);
    }

    #[test]
    fn lists_are_rewritten_in_the_other_installers_form() {
        let mut pip = with(&[("PIP_FIND_LINKS", "http://a\nhttp://b"), ("PIP_NO_BINARY", "a,b"), ("PIP_PRE", "no")]);
        assert_eq!(pip.adapt_to_uv(false), ["--no-binary=a", "--no-binary=b"]);
        assert_eq!(pip.get("UV_FIND_LINKS"), Some("http://a,http://b"));

        let mut uv = with(&[("UV_INDEX", "ours=http://a http://b/?c=d")]);
        uv.adapt_to_pip();
        assert_eq!(uv.get("PIP_EXTRA_INDEX_URL"), Some("http://a http://b/?c=d"));
    }
}
