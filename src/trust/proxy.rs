//! The gateway's proxy variables: what skills inherit of them, and the passwords in them that must be masked.

use std::{collections::BTreeMap, env};

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use percent_encoding::percent_decode_str;

use crate::{
    config::Config,
    skill::{Run, Skill},
};

/// Each of these is also read in capitals.
const PROXIES: [&str; 4] = ["http_proxy", "https_proxy", "ftp_proxy", "all_proxy"];
const EXCEPTIONS: &str = "no_proxy";

/// A skill reaches these without a proxy. A proxy elsewhere could not reach them, and one on this machine would hide
/// from an open gateway that a request comes from a skill.
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

/// A user name with no password is taken for a token if it has this many characters. A shorter one is an ordinary word.
const MIN_TOKEN_CHARS: usize = 16;

/// The proxy variables that are set, by name.
pub struct ProxyVariables(BTreeMap<String, String>);

impl ProxyVariables {
    /// A variable that is the source of a secret is left out, since only the skills with that grant may have it.
    pub fn read(config: &Config) -> Self {
        let is_secret = |name: &str| config.confidential_variables().any(|it| it.eq_ignore_ascii_case(name));
        Self::from_lookup(|name| env::var(name).ok().filter(|_| !is_secret(name)))
    }

    /// Whether the skill's processes inherit the proxy, or its requests go through it.
    pub fn are_used_by(skill: &Skill) -> bool {
        match skill.run {
            Run::Python(_) | Run::Node(_) | Run::Command(_) | Run::Instructions(_) | Run::Mcp(_) => {
                skill.permissions.network
            }
            Run::Http(_) | Run::OpenApi(_) => true,
            Run::Prompt(_) | Run::Pipeline(_) | Run::NoCode | Run::Builtin => false,
        }
    }

    fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let mut variables = BTreeMap::new();
        for name in PROXIES.into_iter().chain([EXCEPTIONS]) {
            let names = [name.to_owned(), name.to_uppercase()];
            let [lower, upper] = names.each_ref().map(|name| lookup(name).filter(|value| !value.trim().is_empty()));
            // Programs differ in which case they read, so a value that is set in one is given in both.
            let values = [lower.clone().or(upper.clone()), upper.or(lower)];
            variables.extend(names.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?))));
        }
        Self(variables)
    }

    fn urls(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(name, _)| !name.eq_ignore_ascii_case(EXCEPTIONS)).map(|(_, url)| url.trim())
    }

    /// The variables for a skill's process. There are none unless a proxy is set.
    pub fn for_skills(mut self) -> BTreeMap<String, String> {
        if self.urls().next().is_none() {
            return BTreeMap::new();
        }
        for name in [EXCEPTIONS.to_owned(), EXCEPTIONS.to_uppercase()] {
            let exceptions = self.0.entry(name).or_default();
            // A star means every host only when it stands alone.
            if exceptions.trim() != "*" {
                let listed: Vec<_> = exceptions.split(',').map(str::trim).filter(|host| !host.is_empty()).collect();
                let missing = LOOPBACK.into_iter().filter(|host| !listed.contains(host));
                *exceptions = listed.iter().copied().chain(missing).collect::<Vec<_>>().join(",");
            }
        }
        // Node's own clients read the variables only when this tells them to.
        self.0.insert("NODE_USE_ENV_PROXY".into(), "1".into());
        self.0
    }

    /// Each proxy's password: as it is written, decoded, and as a `Proxy-Authorization` header has it.
    pub fn passwords(&self) -> Vec<String> {
        // The URL is split by hand, because programs accept one with no scheme, or with a bare `@` in its password.
        let forms = |url: &str| {
            let (login, _host) = url.split_once("://").map_or(url, |(_, rest)| rest).rsplit_once('@')?;
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            // A token often stands alone as the user name.
            let secret = if password.is_empty() && user.chars().count() >= MIN_TOKEN_CHARS { user } else { password };
            let decoded_login: Vec<_> = percent_decode_str(&format!("{user}:{password}")).collect();
            let decoded = percent_decode_str(secret).decode_utf8_lossy().into();
            (!secret.is_empty()).then(|| [secret.to_owned(), decoded, BASE64_STANDARD_NO_PAD.encode(decoded_login)])
        };
        let mut passwords: Vec<_> = self.urls().filter_map(forms).flatten().collect();
        passwords.sort_unstable();
        passwords.dedup();
        passwords
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(set: &[(&str, &str)]) -> ProxyVariables {
        ProxyVariables::from_lookup(|name| set.iter().find(|(it, _)| *it == name).map(|(_, value)| (*value).into()))
    }

    #[test]
    fn a_password_is_found_however_the_url_is_written() {
        let passwords = |url| variables(&[("ALL_PROXY", url)]).passwords();
        assert_eq!(passwords("http://bot:p%40ss@proxy:3128/"), ["Ym90OnBAc3M", "p%40ss", "p@ss"]);
        assert_eq!(passwords("bot:p@ss@proxy:3128"), ["Ym90OnBAc3M", "p@ss"]);
        assert_eq!(passwords("socks5://a-token-of-length@proxy"), ["YS10b2tlbi1vZi1sZW5ndGg6", "a-token-of-length"]);
        assert!(passwords("http://admin@proxy").is_empty());
        assert!(passwords("http://proxy:3128").is_empty());
    }

    #[test]
    fn loopback_is_an_exception_only_where_there_is_a_proxy() {
        let exceptions =
            |listed| variables(&[("HTTP_PROXY", "proxy"), ("NO_PROXY", listed)]).for_skills()["no_proxy"].clone();
        assert_eq!(exceptions(".corp, localhost,"), ".corp,localhost,127.0.0.1,::1");
        assert_eq!(exceptions("*"), "*");
        assert!(variables(&[("no_proxy", ".corp"), ("http_proxy", "")]).for_skills().is_empty());
    }
}
