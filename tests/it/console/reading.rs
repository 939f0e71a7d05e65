//! Reads the console's pages and sends its forms, as a browser would.

use super::{signed_in, token};
use crate::support::*;

fn unescaped(html: &str) -> String {
    [("&quot;", "\""), ("&#x27;", "'"), ("&#x2f;", "/"), ("&lt;", "<"), ("&gt;", ">"), ("&amp;", "&")]
        .iter()
        .fold(html.into(), |text, (entity, character)| text.replace(entity, character))
}

fn without_tags(html: &str) -> String {
    let text: String = html.split('<').map(|piece| piece.split_once('>').map_or(piece, |(_, text)| text)).collect();
    unescaped(&text.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// The value of an attribute, in a piece of a page that starts inside its tag.
fn attribute(html: &str, name: &str) -> Option<String> {
    let tag = html.split('>').next()?;
    Some(unescaped(tag.split_once(&format!("{name}=\""))?.1.split('"').next()?))
}

impl Reply {
    /// The words of a page.
    #[track_caller]
    pub fn words(&self) -> String {
        assert!(self.text.starts_with("<!doctype html>"), "{} {}", self.status, self.text);
        without_tags(&self.text)
    }

    /// The words and the address of each link.
    pub fn links(&self) -> Vec<(String, String)> {
        let link = |html: &str| Some((without_tags(html.split("</a>").next()?), attribute(html, "href")?));
        self.text.split("<a ").skip(1).filter_map(link).collect()
    }

    #[track_caller]
    pub fn link(&self, words: &str) -> String {
        let link = self.links().into_iter().find(|(own, _)| own == words);
        link.unwrap_or_else(|| panic!("no link {words:?} in {}", self.words())).1
    }

    /// What the first control of that name holds.
    #[track_caller]
    pub fn field(&self, name: &str) -> String {
        let found = self.text.split_once(&format!(" name=\"{name}\""));
        let (before, after) = found.unwrap_or_else(|| panic!("no field {name} in {}", self.words()));
        match before.rsplit('<').next().unwrap().split(' ').next().unwrap() {
            "textarea" => unescaped(after.split_once(">\n").unwrap().1.split("</textarea>").next().unwrap()),
            "select" => {
                let mut options = after.split("</select>").next().unwrap().split("<option ").skip(1);
                let chosen = options.find(|option| option.split('>').next().unwrap().ends_with("selected"));
                chosen.map(|it| attribute(it, "value").unwrap_or_else(|| without_tags(it))).unwrap_or_default()
            }
            _ => attribute(after, "value").unwrap_or_default(),
        }
    }
}

pub fn encoded(fields: &[(&str, &str)]) -> String {
    url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
}

impl Gateway {
    /// Someone with a new key, who has signed in to the console and can use the API too.
    pub fn person(&self, name: &str, rights: &str) -> Client {
        let key = self.site.create_key(name, rights);
        signed_in(self, &key).bearer(&key)
    }

    /// The same with the admin's key.
    pub fn admin(&self) -> Client {
        let key = self.site.setting("admin_key");
        signed_in(self, text(&key)).bearer(text(&key))
    }
}

impl Client {
    /// Posts a form with its token, and follows a redirect.
    pub fn submit(&self, path: &str, fields: &[(&str, &str)]) -> Reply {
        let reply = self.post_raw(path, format!("token={}&{}", token(self), encoded(fields)));
        reply.header("location").map(|address| self.get(address)).unwrap_or(reply)
    }
}
