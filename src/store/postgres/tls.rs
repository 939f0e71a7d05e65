//! Translates libpq's `sslmode` and certificate files into sqlx's options.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use sqlx::postgres::{PgConnectOptions, PgSslMode};

use super::parameters::LibpqParameters;

// Without the patch, sqlx would trust every public authority beside the ones that are given to it here.
const _: () = assert!(webpki_roots::TLS_SERVER_ROOTS.is_empty(), "build with the `[patch]` of Skillgate's Cargo.toml");

/// The ways to connect over TCP, in the order in which to try them. The files are read anew each time.
pub fn attempts(parameters: &LibpqParameters, options: &PgConnectOptions) -> Result<Vec<PgConnectOptions>> {
    let wants_system = parameters.get("sslrootcert") == Some("system");
    let mode = parameters.get("sslmode").unwrap_or(if wants_system { "verify-full" } else { "prefer" });
    ensure!(!wants_system || mode == "verify-full", "`sslrootcert=system` needs `sslmode=verify-full`");
    let plain = options.clone().ssl_mode(PgSslMode::Disable);
    if mode == "disable" {
        return Ok(vec![plain]);
    }

    let named = if wants_system { None } else { read(parameters, "sslrootcert", "root.crt")? };
    let authorities = named.or_else(|| (mode == "verify-full").then(system_authorities));
    let mut secure = with_client_certificate(parameters, options.clone())?;
    // libpq checks the server's certificate in every mode, once it has an authority to check it against.
    secure = match authorities {
        Some(pem) => {
            ensure!(
                pem.contains("-----BEGIN CERTIFICATE-----"),
                "no authority's certificate was found; `sslrootcert` must name a file in PEM format"
            );
            if let Some(list) = default_file("root.crl") {
                bail!("the gateway cannot check the revoked certificates in {}", list.display());
            }
            secure.ssl_root_cert_from_pem(pem.into()).ssl_mode(PgSslMode::VerifyCa)
        }
        None if mode == "verify-ca" => bail!("`sslmode=verify-ca` needs the authority's certificate in `sslrootcert`"),
        None => secure.ssl_mode(PgSslMode::Require),
    };
    Ok(match mode {
        "allow" => vec![plain, secure],
        "prefer" => vec![secure, plain],
        "require" | "verify-ca" => vec![secure],
        "verify-full" => vec![secure.ssl_mode(PgSslMode::VerifyFull)],
        _ => bail!("`sslmode` (or PGSSLMODE) must be disable, allow, prefer, require, verify-ca or verify-full"),
    })
}

fn with_client_certificate(parameters: &LibpqParameters, options: PgConnectOptions) -> Result<PgConnectOptions> {
    let Some(certificate) = read(parameters, "sslcert", "postgresql.crt")? else { return Ok(options) };
    let key = read(parameters, "sslkey", "postgresql.key")?.context("the client certificate needs an `sslkey`")?;
    ensure!(
        !key.contains("ENCRYPTED PRIVATE KEY") && !key.contains(",ENCRYPTED"),
        "`sslkey` is encrypted, and the gateway cannot use `sslpassword`; decrypt it with `openssl pkey`"
    );
    Ok(options.ssl_client_cert_from_pem(certificate).ssl_client_key_from_pem(key))
}

/// Reads the file that the parameter names, or else libpq's default file if that exists.
fn read(parameters: &LibpqParameters, name: &str, default: &str) -> Result<Option<String>> {
    let Some(file) = parameters.get(name).map(PathBuf::from).or_else(|| default_file(default)) else { return Ok(None) };
    ensure!(!file.to_string_lossy().contains("-----BEGIN"), "`{name}` must be the name of a file, not its content");
    let content = fs::read(&file).with_context(|| format!("cannot read `{name}` from {}", file.display()))?;
    Ok(Some(String::from_utf8_lossy(&content).trim_start_matches('\u{FEFF}').into()))
}

fn default_file(name: &str) -> Option<PathBuf> {
    Some(env::home_dir()?.join(".postgresql").join(name)).filter(|file| file.exists())
}

fn system_authorities() -> String {
    let pem =
        |der| format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(der));
    rustls_native_certs::load_native_certs().certs.into_iter().map(pem).collect()
}
