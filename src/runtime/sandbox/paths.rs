//! Which of the machine's paths are open to skills, and which never are.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
};

use crate::{
    config::{Config, SecretGrant},
    skill::Skill,
};

/// The paths that every skill may read. `/etc` and `/proc` are not opened whole, because they also hold passwords and
/// other processes' command lines.
const SYSTEM_READABLE: &str = "/usr /bin /sbin /lib /lib32 /lib64 /nix/store /var/cache/fontconfig \
    /etc/ssl/certs /etc/ssl/openssl.cnf /etc/ssl/cert.pem /etc/pki/tls/certs /etc/pki/tls/openssl.cnf /etc/pki/ca-trust \
    /etc/ca-certificates /etc/crypto-policies /etc/resolv.conf /etc/hosts /etc/host.conf /etc/gai.conf \
    /etc/nsswitch.conf /etc/services /etc/protocols /etc/passwd /etc/group /etc/localtime /etc/timezone \
    /etc/ld.so.cache /etc/ld.so.conf /etc/ld.so.conf.d /etc/alternatives /etc/fonts /etc/mime.types /etc/magic \
    /etc/os-release /etc/debian_version /etc/locale.alias /etc/gitconfig /etc/perl \
    /proc/cpuinfo /proc/meminfo /proc/stat /proc/loadavg /proc/uptime /proc/version /proc/filesystems \
    /proc/sys/vm/overcommit_memory /sys/devices/system/cpu /sys/fs/cgroup /sys/kernel/mm/transparent_hugepage \
    /dev/random /dev/urandom \
    /etc/hostname /etc/shells /etc/networks /etc/lsb-release /etc/inputrc /etc/terminfo /etc/magic.mime /etc/gnutls/config \
    /etc/pki/java /etc/.java /etc/maven/m2.conf /etc/maven/logging /etc/xml /etc/sgml /etc/groff /etc/matplotlibrc \
    /etc/papersize /etc/paperspecs /etc/ghostscript /var/lib/ghostscript /etc/texmf /var/lib/texmf \
    /var/lib/libreoffice /var/spool/libreoffice /etc/R /etc/glvnd /etc/vulkan /etc/opt/chrome /opt/google/chrome \
    /proc/sys/kernel/osrelease /proc/sys/kernel/pid_max /proc/sys/fs/inotify /proc/sys/vm/max_map_count \
    /proc/cgroups /sys/devices/system/node";

/// Programs whose packages keep files that they cannot run without in `/etc` or `/opt`. The directory there has this
/// name, or adds a version or a part to it, as `java-17-openjdk` and `chromium.d` do. Servers and package managers are
/// not listed, because their settings hold passwords.
const PROGRAMS_WITH_OWN_DIRS: [&str; 8] =
    ["java", "chromium", "firefox", "libreoffice", "ImageMagick", "GraphicsMagick", "python3", "gtk"];

/// What may follow a program's name in the name of its directory, other than a version.
const PROGRAM_DIR_SUFFIXES: [&str; 4] = ["", ".d", "-browser", "-esr"];

pub const WRITABLE_DEVICES: [&str; 3] = ["/dev/null", "/dev/zero", "/dev/full"];

pub fn system() -> impl Iterator<Item = PathBuf> {
    let entries = ["/etc", "/opt"].into_iter().flat_map(fs::read_dir).flatten().flatten();
    let of_programs = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_program_dir));
    SYSTEM_READABLE.split_whitespace().map(PathBuf::from).chain(of_programs.map(|entry| entry.path()))
}

fn is_program_dir(name: &str) -> bool {
    let is_version = |suffix: &str| suffix.trim_start_matches(['-', '.']).starts_with(|c: char| c.is_ascii_digit());
    let mut suffixes = PROGRAMS_WITH_OWN_DIRS.iter().filter_map(|program| name.strip_prefix(program));
    suffixes.any(|suffix| PROGRAM_DIR_SUFFIXES.contains(&suffix) || is_version(suffix))
}

/// Lists the paths of a manifest's `permissions`, each with whether it is for writing.
pub fn declared(skill: &Skill) -> impl Iterator<Item = (&Path, bool)> {
    let permissions = &skill.permissions;
    (permissions.read.iter().map(|path| (&**path, false))).chain(permissions.write.iter().map(|path| (&**path, true)))
}

/// The paths that a skill both declares and is granted.
#[derive(Default)]
pub struct GrantedPaths {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// The same paths as the manifest has them, which may be through links.
    pub as_declared: Vec<PathBuf>,
}

impl GrantedPaths {
    /// The import check has no project, and may read what any of them may. An MCP server that is started only to be listed
    /// may write there too, since servers open their databases before they answer anything.
    pub fn of(config: &Config, skill: &Skill, project: Option<&str>) -> Self {
        let mut found = Self::default();
        for (path, writes) in declared(skill) {
            let Some(real) = granted(config, skill, project, path, writes) else { continue };
            let may_write = project.is_some() || matches!(skill.run, crate::skill::Run::Mcp(_));
            if writes && may_write { &mut found.write } else { &mut found.read }.push(real);
            found.as_declared.push(path.into());
        }
        found
    }

    /// Whether `path` is one of these paths, or lies in one.
    pub fn contain(&self, path: &Path) -> bool {
        self.read.iter().chain(&self.write).any(|granted| path.starts_with(granted))
    }
}

/// Resolves a declared path, and returns it if it lies within one of the `sandbox.paths` grants. With no project, any
/// project's grant counts.
pub fn granted(config: &Config, skill: &Skill, project: Option<&str>, path: &Path, write: bool) -> Option<PathBuf> {
    let real = fs::canonicalize(path).ok()?;
    let mut grants = config.sandbox.paths.iter().filter(|grant| {
        (grant.write || !write)
            && grant.skills.matches(&skill.name)
            && project.is_none_or(|project| grant.projects.matches(project))
    });
    grants
        .any(|grant| fs::canonicalize(&grant.path).is_ok_and(|granted_dir| real.starts_with(granted_dir)))
        .then_some(real)
}

/// Stands for the settings that decide which of its declared paths a skill's process can reach. A process keeps the
/// rules that it was started with, so it may serve only the calls that have the same digest.
pub fn grants_digest(config: &Config, skill: &Skill, project: &str) -> u64 {
    if declared(skill).next().is_none() {
        return 0;
    }
    let mut hasher = DefaultHasher::new();
    let grants =
        config.sandbox.paths.iter().filter(|it| it.skills.matches(&skill.name) && it.projects.matches(project));
    grants.for_each(|grant| (&grant.path, grant.write).hash(&mut hasher));
    config.secrets.iter().filter_map(SecretGrant::confidential_file).for_each(|file| file.hash(&mut hasher));
    config.oidc.iter().flat_map(|issuer| &issuer.token_file).for_each(|file| file.hash(&mut hasher));
    hasher.finish()
}

/// Lists what stays closed even inside an open directory: the gateway's state, database, configuration and secrets, and
/// the directories of the skills.
pub fn private(config: &Config) -> Vec<PathBuf> {
    let paths = [&config.state_dir].into_iter().chain(&config.file).chain(&config.skills);
    paths.cloned().chain(config.confidential_files()).filter_map(|path| fs::canonicalize(path).ok()).collect()
}

/// Takes the `private` paths out of the `open` ones. Landlock can only allow, so a directory that holds something
/// private is replaced by its other entries.
pub fn excluding(open: Vec<PathBuf>, private: &[PathBuf]) -> Vec<PathBuf> {
    let mut pending: Vec<_> = open.into_iter().filter_map(|path| fs::canonicalize(path).ok()).collect();
    let mut kept = Vec::new();
    while let Some(path) = pending.pop() {
        if !private.iter().any(|private| private.starts_with(&path)) {
            kept.push(path);
        } else if !private.contains(&path) {
            // Links are left out. Landlock checks a link's target, and a rule for the link would open that target.
            let entries = fs::read_dir(path).into_iter().flatten().flatten();
            pending
                .extend(entries.filter(|it| it.file_type().is_ok_and(|kind| !kind.is_symlink())).map(|it| it.path()));
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_programs_own_directory_is_taken_for_it() {
        for name in ["java", "java-17-openjdk", "chromium.d", "ImageMagick-6", "libreoffice25.2", "python3.11"] {
            assert!(is_program_dir(name), "{name}");
        }
        for name in ["java-secrets", "javascript", "chromium.env", "postgresql"] {
            assert!(!is_program_dir(name), "{name}");
        }
    }
}
