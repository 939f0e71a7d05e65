//! Finds the name of a file that a service has sent.

use std::{collections::BTreeMap, sync::LazyLock};

use encoding_rs::{Encoding, WINDOWS_1252};
use percent_encoding::percent_decode_str;
use regex::Regex;
use reqwest::header::{CONTENT_DISPOSITION, HeaderMap};
use url::Url;

use crate::{file_info::last_part, files::NewFile, text::pattern, trust::Mask};

/// A URL that ends in one of these names the program that made the file.
const PAGE_EXTENSIONS: [&str; 9] = ["php", "asp", "aspx", "ashx", "jsp", "cgi", "pl", "htm", "html"];

/// The name in `Content-Disposition`, or else the end of the URL if that looks like a file's name.
pub fn of_response(headers: &HeaderMap, url: &Url, secrets: &BTreeMap<String, String>) -> Option<String> {
    let mask = Mask::new(secrets.values().cloned());
    let usable = |name: String| {
        // The whole is searched, since a secret may have a slash in it.
        let name = last_part(&name).filter(|_| !mask.finds_in(&name))?;
        NewFile::check_labels(Some(name), None).is_ok().then(|| name.to_owned())
    };
    // A secret may also be the whole URL, or its end.
    let is_public = |segment: &&str| !secrets.values().any(|secret| overlaps(secret, segment));
    let stated = headers.get(CONTENT_DISPOSITION).and_then(|value| in_disposition(value.as_bytes()));
    stated.and_then(usable).or_else(|| usable(in_segment(url.path_segments()?.next_back().filter(is_public)?)?))
}

/// Whether a URL's last segment has any of a secret that spans more than that segment.
fn overlaps(secret: &str, segment: &str) -> bool {
    let path = secret.trim().split(['?', '#']).next().unwrap_or_default();
    let end = path.rsplit_once('/').map(|(_, end)| end).filter(|end| !end.is_empty());
    end.is_some_and(|end| {
        percent_decode_str(segment).decode_utf8_lossy().starts_with(&*percent_decode_str(end).decode_utf8_lossy())
    })
}

fn in_segment(segment: &str) -> Option<String> {
    let name = percent_decode_str(segment).decode_utf8().ok()?;
    let extension = name.rsplit_once('.')?.1.to_ascii_lowercase();
    let is_file = !PAGE_EXTENSIONS.contains(&&*extension) && !mime_guess::from_ext(&extension).is_empty();
    is_file.then(|| name.into())
}

/// Reads RFC 6266's `filename*`, or else `filename`. Services send the latter in UTF-8 as well as in Latin-1.
fn in_disposition(header: &[u8]) -> Option<String> {
    static PARAMETER: LazyLock<Regex> =
        LazyLock::new(|| pattern(r#"([^;=\s]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^;]*))"#));
    let header = str::from_utf8(header).map_or_else(|_| WINDOWS_1252.decode(header).0, Into::into);
    let parameter = |name: &str| {
        let found = PARAMETER.captures_iter(&header).find(|found| found[1].eq_ignore_ascii_case(name))?;
        // Any other backslash is left, because it is more often a Windows path than an escape.
        Some(found.get(2).map_or_else(|| found[3].trim().into(), |quoted| quoted.as_str().replace("\\\"", "\"")))
    };
    let extended = |value: String| {
        let [charset, _language, name] = value.splitn(3, '\'').collect::<Vec<_>>()[..] else { return None };
        let bytes: Vec<_> = percent_decode_str(name).collect();
        Some(
            Encoding::for_label(charset.as_bytes())?
                .decode_without_bom_handling_and_without_replacement(&bytes)?
                .into(),
        )
    };
    parameter("filename*").and_then(extended).or_else(|| parameter("filename"))
}

/// Whether the service means the body to be saved as a file.
pub fn is_attachment(headers: &HeaderMap) -> bool {
    let disposition = headers.get(CONTENT_DISPOSITION).map_or(&[][..], |value| value.as_bytes());
    disposition.trim_ascii().to_ascii_lowercase().starts_with(b"attachment")
}

#[cfg(test)]
mod tests {
    use percent_encoding::utf8_percent_encode;
    use proptest::prelude::*;

    use super::*;
    use crate::text::RESERVED;

    fn name(disposition: &[u8], path: &str, secret: &str) -> Option<String> {
        let headers = HeaderMap::from_iter([(CONTENT_DISPOSITION, disposition.try_into().unwrap())]);
        let url = Url::parse(&format!("http://a.example{path}")).unwrap();
        of_response(&headers, &url, &[("KEY".into(), secret.into())].into())
    }

    #[test]
    fn a_stated_name_comes_before_the_url() {
        for (disposition, expected) in [
            (&b"attachment; filename=a b.pdf; size=3"[..], "a b.pdf"),
            (b"inline; note=\"; filename=no\"; FileName = \"a;\\\"b\\\".pdf\"", "a;\"b\".pdf"),
            (b"attachment; filename*=iso-8859-1'en'%A3.pdf; filename=x", "£.pdf"),
            (b"attachment; filename*=UTF-8''%FF; filename=\"\xE9.pdf\"", "é.pdf"),
            (b"attachment; filename=\"C:\\out\\../a.pdf\"", "a.pdf"),
            (b"attachment; filename=\"..\"", "报告.pdf"),
            (b"attachment", "报告.pdf"),
        ] {
            assert_eq!(name(disposition, "/x/报告.pdf?y=z.png", "").unwrap(), expected);
        }
    }

    #[test]
    fn neither_a_secret_nor_a_page_is_a_name() {
        for (path, secret) in [
            ("/get.php", ""),
            ("/v1.2", ""),
            ("/a.pdf/", ""),
            ("/t0ken-value.pdf", "t0ken-value"),
            ("/t0ken%2Fvalue.pdf", "t0ken/value"),
            ("/x/t0ken.pdf", "http://a.example/x/t0ken.pdf?sig=1"),
            ("/x/t0ken.pdf", "http://a.example/x/t0ken"),
        ] {
            assert_eq!(name(b"inline", path, secret), None, "{path}");
        }
        assert_eq!(name(b"inline", "/x/a.pdf", "http://a.example/x").unwrap(), "a.pdf");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_name_is_read_back_in_both_forms(name in "[a\";=' %测]{1,8}") {
            let quoted = format!("attachment; filename=\"{}\"", name.replace('"', "\\\""));
            let extended = format!("attachment; filename=x; filename*=UTF-8''{}", utf8_percent_encode(&name, RESERVED));
            prop_assert_eq!(&in_disposition(quoted.as_bytes()).unwrap(), &name);
            prop_assert_eq!(in_disposition(extended.as_bytes()).unwrap(), name);
        }
    }
}
