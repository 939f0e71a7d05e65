//! Reads the values of `OTEL_` variables by the rules of OpenTelemetry's specification: an empty variable is unset, and
//! one that cannot be understood is unset with a warning.

use std::{collections::BTreeMap, env, time::Duration};

use percent_encoding::percent_decode_str;

use crate::text;

/// The specification lets a timeout of zero, which means no limit, be a very long time instead.
const NO_TIMEOUT: Duration = Duration::from_millis(u32::MAX as u64);

pub struct Variables {
    /// The variables that have a value and that nothing has taken yet.
    unread: BTreeMap<String, String>,
    /// Every name that was asked for, from which a misspelt one gets its suggestion.
    known: Vec<String>,
    pub warnings: Vec<String>,
}

impl Variables {
    pub fn from_environment() -> Self {
        Self::new(env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into())))
    }

    pub fn new(all: impl IntoIterator<Item = (String, String)>) -> Self {
        let trimmed = all.into_iter().map(|(name, value)| (name, value.trim().to_owned()));
        let unread = trimmed.filter(|(name, value)| name.starts_with("OTEL_") && !value.is_empty()).collect();
        Self { unread, known: Vec::new(), warnings: Vec::new() }
    }

    pub fn peek(&self, name: &str) -> Option<&str> {
        self.unread.get(name).map(String::as_str)
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        self.known.push(name.into());
        self.unread.remove(name)
    }

    /// Takes all of `names`, and returns the name and the value of the first that is set.
    pub fn take_first(&mut self, names: &[impl AsRef<str>]) -> Option<(String, String)> {
        let set = names.iter().filter_map(|name| Some((name.as_ref().to_owned(), self.take(name.as_ref())?)));
        set.reduce(|first, _| first)
    }

    /// Takes all of `names`, and returns the first value that `parse` accepts, which it gets in lower case. A warning
    /// shows any other value, so this is not for variables that may hold a credential.
    pub fn parse<T>(
        &mut self,
        names: &[impl AsRef<str>],
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let values = names.iter().map(AsRef::as_ref).filter_map(|name| {
            let value = self.take(name)?;
            let parsed = parse(&value.to_lowercase());
            if parsed.is_none() {
                self.warnings.push(format!("{name} is ignored: it is {value:?}, and the gateway takes {expected}"));
            }
            parsed
        });
        values.reduce(|first, _| first)
    }

    pub fn choice<T: Copy>(&mut self, names: &[impl AsRef<str>], choices: &[(&str, T)]) -> Option<T> {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        let find = |text: &str| choices.iter().find(|(word, _)| *word == text).map(|(_, choice)| *choice);
        self.parse(names, &format!("one of {}", words.join(", ")), find)
    }

    pub fn integer(&mut self, names: &[impl AsRef<str>], least: u32) -> Option<usize> {
        let parse = |text: &str| text.parse::<u32>().ok().filter(|number| *number >= least);
        self.parse(names, &format!("a whole number from {least}"), parse).map(|number| number as usize)
    }

    pub fn duration(&mut self, names: &[impl AsRef<str>]) -> Option<Duration> {
        let milliseconds = self.parse(names, "a whole number of milliseconds", |text| text.parse::<u32>().ok())?;
        Some(Duration::from_millis(milliseconds.into()))
    }

    pub fn timeout(&mut self, names: &[impl AsRef<str>]) -> Option<Duration> {
        self.duration(names).map(|timeout| if timeout.is_zero() { NO_TIMEOUT } else { timeout })
    }

    /// Reads a list between commas, and returns those of its words that are `supported` or `unsupported`. The latter
    /// are the specification's other values: each gets a warning, but it still replaces the variable's default.
    pub fn list(&mut self, name: &str, supported: &str, unsupported: &str) -> Vec<String> {
        let value = self.take(name).unwrap_or_default().to_lowercase();
        let words = value.split(',').map(str::trim).filter(|word| !word.is_empty());
        for word in words.clone().filter(|word| !text::is_in(supported, word)) {
            let supported = supported.replace(' ', " and ");
            self.warnings.push(format!("{word:?} in {name} has no effect: the gateway supports only {supported}"));
        }
        words.filter(|word| text::is_in(supported, word) || text::is_in(unsupported, word)).map(String::from).collect()
    }

    /// Takes variables that lose to one of the gateway's own settings, with a warning for each that is set.
    pub fn overrule(&mut self, names: &[impl AsRef<str>], setting: &str) {
        for name in names.iter().map(AsRef::as_ref) {
            if self.take(name).is_some() {
                self.warnings.push(format!("{name} is ignored, because the setting `{setting}` wins over it"));
            }
        }
    }

    /// Takes all the variables that are left, with a warning for each that gives `reason`.
    pub fn warn_of_the_rest(&mut self, reason: &str) {
        for name in std::mem::take(&mut self.unread).into_keys() {
            let meant = self.known.iter().find(|known| strsim::damerau_levenshtein(known, &name) <= 2);
            let advice = meant.map(|meant| format!("; did you mean {meant}?")).unwrap_or_default();
            self.warnings.push(format!("{name} has no effect: {reason}{advice}"));
        }
    }
}

/// Parses `name=value` pairs between commas, with both parts percent-encoded. Returns `None` if any is malformed.
pub fn parse_pairs(text: &str) -> Option<Vec<(String, String)>> {
    let decode = |part: &str| Some(percent_decode_str(part.trim()).decode_utf8().ok()?.into_owned());
    let pair = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        Some((decode(name).filter(|name| !name.is_empty())?, decode(value)?))
    };
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(pair).collect()
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn pairs_keep_plus_signs_and_padding_and_are_refused_whole() {
        assert_eq!(parse_pairs("a=Basic x+y==,").unwrap(), [("a".into(), "Basic x+y==".into())]);
        for text in ["a=1,b", "=1", "a=%ff"] {
            assert_eq!(parse_pairs(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn encoded_pairs_come_back(pairs in prop::collection::vec(("[a-z,=% é]{1,6}", "[a-z,=%+; é]{0,6}"), 0..4)) {
            let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
            let text: Vec<_> = pairs.iter().map(|(name, value)| format!(" {} = {}", encode(name), encode(value))).collect();
            prop_assert_eq!(parse_pairs(&text.join(",")), Some(pairs));
        }
    }
}
