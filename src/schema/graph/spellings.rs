//! Finds a string among the options of an `enum`, without comparing it to each of them.

use std::collections::HashMap;

use serde_json::Value;

/// The options that are strings, by their lower-case form.
#[derive(Debug)]
pub struct Spellings {
    by_lower_case: HashMap<String, Vec<String>>,
    /// The most characters in any of those forms. A longer text matches none, so it is not even copied.
    longest: usize,
}

impl Spellings {
    pub fn of(options: &[Value]) -> Self {
        let mut by_lower_case = HashMap::<String, Vec<_>>::new();
        for option in options.iter().filter_map(Value::as_str) {
            by_lower_case.entry(lower_case(option).collect()).or_default().push(option.into());
        }
        Self { longest: by_lower_case.keys().map(|form| form.chars().count()).max().unwrap_or(0), by_lower_case }
    }

    pub fn contains(&self, text: &str) -> bool {
        self.alike(text).iter().any(|option| option == text)
    }

    /// The only option that differs from `text` in nothing but letter case, unless `text` is an option itself.
    pub fn in_other_case(&self, text: &str) -> Option<&str> {
        match self.alike(text) {
            [only] if only != text => Some(only),
            _ => None,
        }
    }

    fn alike(&self, text: &str) -> &[String] {
        let form: String = lower_case(text).take(self.longest + 1).collect();
        self.by_lower_case.get(&form).map_or(&[], Vec::as_slice)
    }
}

fn lower_case(text: &str) -> impl Iterator<Item = char> {
    text.chars().flat_map(char::to_lowercase)
}
