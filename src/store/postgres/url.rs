//! Parses a Postgres URL: `postgres://user:password@host:port,host:port/dbname?name=value&name=value`.

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode_str;

const ENCODE: &str = "percent-encode the user and the password, or pass the password in PGPASSWORD";

/// The parameters that the URL sets, in order. A later one replaces an earlier one with the same name.
pub fn parse(url: &str) -> Result<Vec<(String, String)>> {
    // A secret that was written by `echo` ends in a line break.
    let (_, rest) = url.trim().split_once("://").context("the URL must start with postgres://")?;
    let (credentials, rest) = match rest.find(['@', '/']) {
        Some(end) if rest[end..].starts_with('@') => (&rest[..end], &rest[end + 1..]),
        _ => ("", rest),
    };
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (addresses, dbname) = location.split_once('/').unwrap_or((location, ""));
    // libpq would take the rest of a password for a host, a database or a user, and errors quote those.
    let has_query_in_credentials = user.contains('?') || password.contains("password=");
    ensure!(
        !location.contains('@') && !has_query_in_credentials && (credentials.is_empty() || !addresses.contains('=')),
        "the URL has an `@` that does not end its user and password; {ENCODE}"
    );
    let addresses: Vec<_> = addresses.split(',').map(host_and_port).collect::<Result<_>>()?;
    let (hosts, ports): (Vec<_>, Vec<_>) = addresses.into_iter().unzip();
    let (host, port) = (hosts.join(","), ports.join(","));

    let parts = [("user", user), ("password", password), ("host", &host), ("port", &port), ("dbname", dbname)];
    let mut pairs: Vec<_> = parts.into_iter().filter(|(_, value)| !value.is_empty()).collect();
    for pair in query.split_terminator('&') {
        match pair.split_once('=') {
            Some((name, value)) if !value.contains('=') => pairs.push((name, value)),
            _ => bail!("each parameter of the URL must be `name=value`, with %26 for `&` and %3D for `=` in a value"),
        }
    }
    pairs.into_iter().map(|(name, value)| Ok((decode(name)?, decode(value)?))).collect()
}

fn host_and_port(address: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = address.strip_prefix('[') else {
        return Ok(address.split_once(':').unwrap_or((address, "")));
    };
    let parts = bracketed.split_once("]:").or_else(|| Some((bracketed.strip_suffix(']')?, "")));
    parts.filter(|(host, _)| !host.is_empty()).context("an IPv6 address in the URL must be like [::1] or [::1]:5432")
}

/// Decodes percent escapes. Unlike in a web form, `+` stays as it is.
fn decode(text: &str) -> Result<String> {
    let is_escape = |after: &str| after.get(..2).is_some_and(|hex| hex::decode(hex).is_ok_and(|byte| byte != [0]));
    ensure!(text.split('%').skip(1).all(is_escape), "the URL has a `%` that starts no valid escape; {ENCODE}");
    Ok(percent_decode_str(text).decode_utf8().ok().context("the URL's escapes are not UTF-8")?.into())
}

#[cfg(test)]
mod tests {
    use percent_encoding::utf8_percent_encode;
    use proptest::prelude::*;

    use super::*;
    use crate::{testing::seeded, text::RESERVED};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn encoded_parts_come_back_as_they_were(parts in proptest::array::uniform4("[a%@:/?&=+#\\[\\] 库]{1,8}")) {
            let [user, password, dbname, options] = parts.each_ref().map(|part| utf8_percent_encode(part, RESERVED));
            let parsed = parse(&format!("postgres://{user}:{password}@[::1]:1,db/{dbname}?options={options}\n"));
            let [user, password, dbname, options] = parts;
            let (host, port) = ("::1,db".into(), "1,".into());
            let names = ["user", "password", "host", "port", "dbname", "options"].map(String::from);
            let expected = names.into_iter().zip([user, password, host, port, dbname, options]);
            prop_assert_eq!(parsed.unwrap(), expected.collect::<Vec<_>>());
        }

        #[test]
        fn a_password_that_is_not_encoded_becomes_no_host_or_database(around in "[1%@:/,+#\\[\\]]{0,4}") {
            match parse(&format!("postgres://user:{around}secret{around}@db/records")) {
                Ok(pairs) => prop_assert!(pairs.iter().all(|(name, it)| name == "password" || !it.contains("secret"))),
                Err(error) => prop_assert!(!error.to_string().contains("secret")),
            }
        }
    }
}
