//! Turns the credentials in what is imported into declared secrets.
//!
//! A value is taken for a credential unless it is plainly none. One secret too many costs a line of configuration, and
//! one too few puts a token in a repository.

use std::{collections::BTreeMap, path::Path, sync::LazyLock};

use percent_encoding::percent_decode_str;
use regex::Regex;

use crate::text::{first_free_name, is_in, pattern};

/// Words in a name that say that its value is a credential.
static SECRET_NAME: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?i)key|token|secret|pass|pwd|auth|cred|cookie|session|private|dsn|sign|bearer|app ?id|\b(pat|pw|sig)\b")
});
/// How a client's settings name a value that is kept elsewhere: `${TOKEN}`, `${env:TOKEN}` or `${input:token}`.
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{(?:\w+:)?([A-Za-z][\w.-]*)(?::-([^}]*))?\}"));
/// A password before an `@`, a token after its scheme, or a query, anywhere in a text.
static EMBEDDED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?i)[^\s/]:[^\s/@][^\s@]*@|://[^\s/@]+@|^\w+/[^\s/@]+@\w|\b(bearer|basic) +\w|://\S*\?\S")
});
/// A name such as `--max-tokens` or `--session-dir`, which has a secret's word and is none.
static NAMES_SETTING: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?i)^-*(no|max|min)[-_]|[-_](count|dir|limit|timeout|ttl)$"));
static LONG_WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"[A-Za-z0-9_+=-]{20,}"));
static SCHEME: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[\w+.-]+://"));
/// Matches any text. A placeholder may stand for the scheme and the host.
static URL: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?s)^([\w+.-]+://|\$\{[^}]*\}|)(?:([^/?#]*)@)?([^/?#]*)([^?#]*)(?:\?([^#]*))?"));

const SCHEME_WORDS: &str = "bearer basic token bot";
/// The last words of the names whose values say how a server is to behave.
const HARMLESS_ENDINGS: &str = "accept agent base debug dir directory endpoint env environment file folder format host id \
    lang language level locale mode model name path port region root timeout timezone transport type tz uri url version";

/// The secrets of one collection, with the values that the input has for them.
pub struct Secrets {
    /// The collection's name.
    prefix: String,
    pub values: BTreeMap<String, Option<String>>,
    /// What the input says that some of its placeholders stand for.
    pub placeholders: BTreeMap<String, String>,
}

impl Secrets {
    pub fn new(collection: &str) -> Self {
        Self { prefix: collection.into(), values: BTreeMap::new(), placeholders: BTreeMap::new() }
    }

    /// Declares a secret for `purpose`, and returns the template that stands for it. Its name begins with the collection's,
    /// so that the `API_KEY` of one server is never that of another.
    pub fn declare(&mut self, purpose: &str, value: Option<&str>) -> String {
        let prefix = format!("{}_", self.prefix.to_uppercase());
        let purpose = purpose.to_uppercase();
        self.declare_as(&format!("{prefix}{}", purpose.strip_prefix(&prefix).unwrap_or(&purpose)), value)
    }

    fn declare_as(&mut self, name: &str, value: Option<&str>) -> String {
        let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let stem = words.collect::<Vec<_>>().join("_").to_uppercase();
        let stem = if stem.starts_with(char::is_alphabetic) { stem } else { format!("SECRET_{stem}") };
        let name = first_free_name(&stem, |name| self.values.get(name).is_none_or(|known| known.as_deref() == value));
        self.values.insert(name.clone(), value.map(String::from));
        format!("{{{{ secrets.{name} }}}}")
    }

    /// The template for the value of a variable.
    pub fn variable(&mut self, name: &str, value: &str) -> String {
        self.unless_credential(name, value).unwrap_or_else(|| self.declare(name, Some(value)))
    }

    /// The template for the value of a header. The word before a token stays in view.
    pub fn header(&mut self, name: &str, value: &str) -> String {
        self.unless_credential(name, value).unwrap_or_else(|| match value.split_once(' ') {
            Some((scheme, token)) if is_in(SCHEME_WORDS, &scheme.to_lowercase()) => {
                format!("{scheme} {}", self.declare("token", Some(token.trim())))
            }
            _ => self.declare(name.strip_prefix("X-").unwrap_or(name), Some(value)),
        })
    }

    /// The template for one word of a command, which follows the word `before`.
    pub fn argument(&mut self, before: &str, word: &str) -> String {
        let is_name =
            |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let flag = Some(before)
            .filter(|it| it.starts_with('-') && !it.contains('=') && !word.starts_with("--"))
            .unwrap_or_default();
        match word.split_once('=').filter(|(name, _)| is_name(name)) {
            _ if is_in("--header --headers -H", flag)
                && let Some((name, value)) = word.split_once(':') =>
            {
                format!("{}: {}", literal(name), self.header(name, value.trim()))
            }
            Some((flag @ ("--header" | "--headers"), header)) => format!("{flag}={}", self.argument(flag, header)),
            _ if is_secret_name(flag) || is_in("-p -k -t", flag) => self.flag_value(flag, word),
            Some((name, value)) if name.starts_with('-') => format!("{name}={}", self.flag_value(name, value)),
            Some((name, value)) if !word.contains([';', ' ']) => format!("{name}={}", self.variable(name, value)),
            _ => self.flag_value(flag, word),
        }
    }

    fn flag_value(&mut self, flag: &str, value: &str) -> String {
        let names_secret = is_secret_name(flag)
            || is_in("-p -k -t", flag) && !is_plain(value) && !is_in("stdio sse http", value)
            || is_in("-u --user", flag) && value.contains(':');
        // A connection string, a command or a piece of JSON has names of its own inside.
        let own = PLACEHOLDER.replace_all(value, "");
        let holds_secret = !SCHEME.is_match(value) && own.contains(['=', '{', ' ']) && is_secret_name(&own);
        match !is_only_placeholder(value)
            && (names_secret || holds_secret || looks_random(&own) || EMBEDDED.is_match(&own))
        {
            true => self.declare(if flag.is_empty() { "argument" } else { flag }, Some(value)),
            false => self.with_placeholders(value),
        }
    }

    /// It is `None` if the whole value has to be a secret.
    fn unless_credential(&mut self, name: &str, value: &str) -> Option<String> {
        let (last_word, own) =
            (name.rsplit(['_', '-']).next().unwrap_or_default().to_lowercase(), PLACEHOLDER.replace_all(value, ""));
        let is_setting = is_in(HARMLESS_ENDINGS, &last_word) || is_plain(value) || value.starts_with('/');
        let is_harmless = is_setting
            && !is_secret_name(name)
            && !looks_random(&own)
            && !own.contains(['=', '@', '?'])
            && !EMBEDDED.is_match(&own);
        (is_harmless || is_only_placeholder(value)).then(|| self.with_placeholders(value))
    }

    /// The template for the URL of a server or a document, with a secret for each part that may be a credential.
    pub fn url(&mut self, text: &str) -> String {
        let parts = URL.captures(text).expect("the pattern matches any text");
        let part = |number| parts.get(number).map(|found| found.as_str());
        let mut url = self.with_placeholders(&parts[1]);
        if let Some(user) = part(2) {
            let (user, password) = user.split_once(':').map_or((None, user), |(user, password)| (Some(user), password));
            url.extend(user.map(|user| self.url_part("user", user, looks_random(user) || password.is_empty()) + ":"));
            url += &(self.url_part("password", password, true) + "@");
        }
        url += &self.with_placeholders(&parts[3]);
        let segments = parts[4].split('/').map(|segment| self.url_part("path_key", segment, looks_random(segment)));
        url += &segments.collect::<Vec<_>>().join("/");
        let pair = |pair: &str| match pair.split_once('=') {
            Some((name, value)) => format!(
                "{}={}",
                literal(name),
                self.url_part(
                    name,
                    value,
                    is_secret_name(name) || !is_plain(value) && !is_in(HARMLESS_ENDINGS, name) || looks_random(value)
                )
            ),
            None => self.url_part("query", pair, looks_random(pair)),
        };
        url.extend(part(5).map(|query| format!("?{}", query.split('&').map(pair).collect::<Vec<_>>().join("&"))));
        url
    }

    fn url_part(&mut self, purpose: &str, part: &str, is_secret: bool) -> String {
        match is_secret && !is_only_placeholder(part) {
            true => self.declare(purpose, Some(&percent_decode_str(part).decode_utf8_lossy())),
            false => self.with_placeholders(part),
        }
    }

    fn with_placeholders(&mut self, text: &str) -> String {
        let (mut template, mut copied) = (String::new(), 0);
        for found in PLACEHOLDER.captures_iter(text) {
            let whole = found.get(0).expect("the pattern has matched");
            let default = found.get(2).map(|it| it.as_str());
            let plain = default.filter(|it| is_plain(it) && !is_secret_name(&found[1]));
            template += &literal(&text[copied..whole.start()]);
            template += &match (self.placeholders.get(&found[1]).cloned(), plain) {
                (Some(value), _) => self.declare(&found[1], Some(&value)),
                (None, Some(plain)) => literal(plain),
                (None, None) => self.declare_as(&found[1], default),
            };
            copied = whole.end();
        }
        template + &literal(&text[copied..])
    }
}

/// A template that gives exactly this text.
pub fn literal(text: &str) -> String {
    static OPENER: LazyLock<Regex> = LazyLock::new(|| pattern(r"\{[{%#]|\{$"));
    OPENER.replace_all(text, "{{ '$0' }}").into()
}

fn is_secret_name(name: &str) -> bool {
    SECRET_NAME.is_match(&name.replace('_', " ")) && !NAMES_SETTING.is_match(name)
}

/// Whether the text has no value of its own, beside the word that goes before a token.
fn is_only_placeholder(text: &str) -> bool {
    let own = PLACEHOLDER.replace_all(text, "").trim().to_lowercase();
    own.is_empty() || own.len() < text.trim().len() && is_in(SCHEME_WORDS, &own)
}

fn is_plain(value: &str) -> bool {
    is_in("true false yes no on off", &value.to_lowercase())
        || value.len() <= 5 && value.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether the text has a long word that no person would choose. The path of something on this machine is no key.
fn looks_random(text: &str) -> bool {
    let is_path = text.starts_with('/') && Path::new(text).exists();
    !is_path
        && LONG_WORD.find_iter(text).any(|word| {
            let count = |is: fn(&u8) -> bool| word.as_str().bytes().filter(is).count();
            count(u8::is_ascii_digit) >= 3 || count(u8::is_ascii_uppercase) >= 4 && count(u8::is_ascii_lowercase) >= 4
        })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;
    use crate::{
        config::Config,
        runtime::OperatorValues,
        template::{Template, text_of},
    };

    /// What the gateway makes of a template, given the secrets.
    fn render(template: &str, secrets: &Secrets) -> String {
        let secrets = secrets.values.iter().map(|(name, value)| (name.clone(), value.clone().unwrap())).collect();
        let scope = OperatorValues { secrets, ..OperatorValues::default() }.scope(&Config::defaults().limits);
        text_of(Template::compile(template).unwrap().render(&scope).unwrap().unwrap().view())
    }

    #[test]
    fn what_is_plainly_no_credential_stays_in_view() {
        let mut secrets = Secrets::new("s");
        for (name, value) in
            [("LOG_LEVEL", "info"), ("API_URL", "https://a.example/v1"), ("DEBUG", "true"), ("STORE", "/srv/a")]
        {
            assert_eq!(secrets.variable(name, value), value);
        }
        for (before, word) in [
            ("", "--headless"),
            ("--browser", "chromium"),
            ("", "@scope/server-sequential-thinking"),
            ("-p", "8080"),
            ("--feed", "https://a.example/@acme/feed"),
            ("--max-tokens", "4096"),
            ("--session-dir", "/srv/a"),
        ] {
            assert_eq!(secrets.argument(before, word), word);
        }
        assert!(secrets.values.is_empty());
    }

    #[test]
    fn a_placeholder_hides_no_credential_beside_it() {
        let mut secrets = Secrets::new("s");
        assert_eq!(secrets.header("Authorization", "Bearer ${T}"), "Bearer {{ secrets.T }}");
        assert_eq!(secrets.argument("--port", "${PORT:-8080}"), "8080");
        let url = "postgres://app:hunter2@${HOST}/x";
        let templates = [
            secrets.variable("DATABASE_URL", url),
            secrets.argument("", url),
            secrets.variable("PW", "hunter${N}"),
            secrets.url("${BASE:-http://a.example}/mcp?api_key=hunter2"),
            secrets.url("a.example/mcp?key=hunter2"),
        ];
        assert!(!templates.concat().contains("hunter"), "{templates:?}");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_credential_leaves_the_template_and_comes_back_from_its_secret(
            password in "Zq[a-z0-9]{4,30}",
            (before, word) in select(vec![
                ("--api-key", "$"), ("", "--token=$"), ("-e", "DB_PW=$"), ("", "postgres://app:$@db/x"), ("-p", "$"),
                ("--url", "https://a.example/x?k=$"), ("--header", "Authorization: Bearer $"), ("", "Server=a;Password=$"),
                ("--config", r#"{"apiKey":"$"}"#), ("", "--url=https://$@a.example"), ("", "--header=Authorization: Bearer $"),
                ("Authorization", "Bearer $"), ("-c", "srv --token $"), ("", "jdbc:mysql://root:$@db"), ("", "root:$@tcp(db)/x"),
                ("", "postgres://app:$/a@db/x"), ("", "scott/$@db:1521/x"), ("--user", "admin:$"),
            ]),
            name in select(vec!["GITHUB_PAT", "WHATEVER", "API_KEY_ID", "WOLFRAM_APP_ID", "X"]),
        ) {
            let (mut secrets, word) = (Secrets::new("s"), word.replace('$', &password));
            let templates = [secrets.argument(before, &word), secrets.variable(name, &password), secrets.header(name, &password)];
            prop_assert!(!templates.concat().contains(&password), "{templates:?}");
            prop_assert_eq!(templates.map(|it| render(&it, &secrets)), [word, password.clone(), password]);
        }

        #[test]
        fn any_text_stays_text(text in "[a{}%# ']{1,12}") {
            prop_assert_eq!(render(&format!("a{}a", literal(&text)), &Secrets::new("s")), format!("a{text}a"));
        }
    }
}
