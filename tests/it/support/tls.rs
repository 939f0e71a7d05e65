//! Certificates from a test's own authority, and TLS in front of a `Server`.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use super::{programs::Background, *};

/// Writes `NAME.crt` and `NAME.key` to the site for `ca`, for a `server` on loopback and a `client` that it has signed,
/// and for `other`, which is an unrelated authority.
pub fn write_certificates(site: &Site) {
    let signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE";
    let server = format!("{signed} -addext subjectAltName=DNS:localhost,IP:127.0.0.1");
    for (name, more) in [("ca", ""), ("other", ""), ("server", &server), ("client", signed)] {
        let new_key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        openssl(site, &format!("{new_key} -subj /CN={name} -keyout {name}.key -out {name}.crt {more}"));
    }
}

pub fn openssl(site: &Site, words: &str) {
    programs::run(Command::new(programs::require("openssl")).args(words.split_whitespace()).current_dir(site.path("")));
}

pub struct TlsProxy {
    pub url: String,
    _process: Background,
}

impl TlsProxy {
    /// Uses the site's certificates. With `is_mutual`, it takes only clients that the site's authority has signed.
    pub fn to(server: &Server, site: &Site, is_mutual: bool) -> Self {
        Self::to_url(&server.url, site, is_mutual)
    }

    pub fn to_url(url: &str, site: &Site, is_mutual: bool) -> Self {
        let mut command = Command::new(programs::bare_python());
        command.arg(format!("{ROOT}/tests/it/support/tls_proxy.py")).arg(url.rsplit(':').next().unwrap());
        command.args(is_mutual.then_some("ca.crt")).current_dir(site.path(""));
        let mut process = Background(command.stdout(Stdio::piped()).spawn().unwrap());
        let port = BufReader::new(process.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { url: format!("https://127.0.0.1:{port}"), _process: process }
    }
}
