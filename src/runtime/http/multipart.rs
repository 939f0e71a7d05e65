//! Writes a multipart body (RFC 7578).

use percent_encoding::{CONTROLS, utf8_percent_encode};
use reqwest::header::HeaderValue;

use super::{
    body::{Body, Piece},
    file_values::content_type_of,
};
use crate::file_info::{FileInfo, last_part};

pub struct Multipart {
    /// It is random, so that no value and no file can end its own part and begin another.
    boundary: String,
    pieces: Vec<Piece>,
    bytes_in_pieces: usize,
    /// What has been written since the last file.
    tail: Vec<u8>,
}

impl Multipart {
    pub fn new() -> Self {
        let mut random = [0; 16];
        getrandom::fill(&mut random).expect("the system has random numbers");
        Self { boundary: hex::encode(random), pieces: Vec::new(), bytes_in_pieces: 0, tail: Vec::new() }
    }

    /// The stated type, or else `multipart/form-data`, with this body's boundary in place of any that it has.
    pub fn content_type(&self, stated: Option<&str>) -> HeaderValue {
        let parts = stated.unwrap_or("multipart/form-data").split(';').map(str::trim);
        let kept: Vec<_> = parts.filter(|it| !it.is_empty() && !it.to_lowercase().starts_with("boundary")).collect();
        format!("{}; boundary={}", kept.join("; "), self.boundary).try_into().expect("made of a header's own text")
    }

    /// `media_type` must be fit for a header. A part without one is plain text.
    pub fn add_text(&mut self, name: &str, media_type: Option<&str>, text: &str) {
        self.begin_part(name);
        media_type.into_iter().for_each(|media_type| self.write(&["\r\nContent-Type: ", media_type]));
        self.write(&["\r\n\r\n", text, "\r\n"]);
    }

    pub fn add_file(&mut self, name: &str, file: &FileInfo) {
        self.begin_part(name);
        // A careless service would use the name as a path, so it gets no directories, as from a browser.
        self.write(&["; filename=", &quoted(last_part(&file.name).unwrap_or("file")), "\r\nContent-Type: "]);
        self.tail.extend_from_slice(content_type_of(file).as_bytes());
        self.write(&["\r\n\r\n"]);
        self.bytes_in_pieces += self.tail.len();
        self.pieces.extend([Piece::Bytes(std::mem::take(&mut self.tail).into()), Piece::File(file.clone())]);
        self.write(&["\r\n"]);
    }

    pub fn bytes_in_memory(&self) -> usize {
        self.bytes_in_pieces + self.tail.len()
    }

    pub fn finish(mut self) -> Body {
        self.write(&[&format!("--{}--\r\n", self.boundary)]);
        self.pieces.push(Piece::Bytes(self.tail.into()));
        Body(self.pieces)
    }

    fn begin_part(&mut self, name: &str) {
        self.write(&[&format!("--{}\r\nContent-Disposition: form-data; name={}", self.boundary, quoted(name))]);
    }

    fn write(&mut self, texts: &[&str]) {
        texts.iter().for_each(|text| self.tail.extend_from_slice(text.as_bytes()));
    }
}

/// A name as a quoted string in UTF-8. Browsers write a quote as `%22`, but few servers turn that back, while they do
/// read `\"`. No header can hold a line break, so control characters are percent-encoded.
fn quoted(name: &str) -> String {
    let mut quoted = String::from('"');
    for c in name.chars() {
        match c {
            '"' | '\\' => quoted.extend(['\\', c]),
            c if c.is_ascii_control() => quoted.extend(utf8_percent_encode(&c.to_string(), CONTROLS)),
            c => quoted.push(c),
        }
    }
    quoted + "\""
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn another_parser_finds_each_field_whole(
            fields in prop::collection::vec(("[a\"\r\n;= 测]{1,6}", "(\r\n|--|a|测|\"){0,6}"), 0..4),
        ) {
            let mut multipart = Multipart::new();
            fields.iter().for_each(|(name, text)| multipart.add_text(name, None, text));
            let boundary = multipart.boundary.clone();
            let [Piece::Bytes(bytes)] = &multipart.finish().0[..] else { panic!("text alone is one piece") };
            let mut parser = multer::Multipart::new(stream::iter([Ok::<_, std::io::Error>(bytes.clone())]), boundary);
            for (name, text) in fields {
                let field = parser.next_field().now_or_never().unwrap().unwrap().unwrap();
                prop_assert_eq!(field.headers().len(), 1);
                prop_assert_eq!(field.name().unwrap(), name.replace('\r', "%0D").replace('\n', "%0A"));
                prop_assert_eq!(field.text().now_or_never().unwrap().unwrap(), text);
            }
            prop_assert!(parser.next_field().now_or_never().unwrap().unwrap().is_none());
        }
    }
}
