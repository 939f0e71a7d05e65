//! Checks of bodies and files: compression, multipart forms, types and names in headers, images and models' weights.

use std::{collections::BTreeMap, io::Read};

use futures_util::{FutureExt, stream};
use reqwest::header::{CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderValue};

use super::group::{Group, Parser, first_line_and_rest};
use crate::{
    file_info::disk_name_of,
    provider::{ImageBudget, Provider},
    runtime::http::{
        body::Piece,
        content::Label,
        decompress::{Decompressor, Step},
        file_name,
        multipart::Multipart,
    },
};

pub const GROUP: Group = Group(&[
    Parser {
        check: compressed_body,
        seeds: &[
            include_bytes!("../../tests/fuzz/seeds/gzip.bin"),
            include_bytes!("../../tests/fuzz/seeds/zlib.bin"),
            include_bytes!("../../tests/fuzz/seeds/deflate.bin"),
            include_bytes!("../../tests/fuzz/seeds/brotli.bin"),
            include_bytes!("../../tests/fuzz/seeds/zstd.bin"),
            include_bytes!("../../tests/fuzz/seeds/two_codings.bin"),
        ],
    },
    Parser { check: multipart_field, seeds: &[b"a", b"a\"; filename=\"b\r\n\r\n--"] },
    Parser { check: labelled_text, seeds: &[b"text/csv; charset=latin1\na,\xe4", b"application/json\n\xff\xfe1\0"] },
    Parser {
        check: file_name,
        seeds: &[b"attachment; filename=\"..\\a \\\"b.pdf\"", b"inline; filename*=UTF-8'en'%2E%2E%2F%E6%B5%8B%0A.txt"],
    },
    Parser {
        check: image,
        seeds: &[
            include_bytes!("../../tests/images/chart.png"),
            include_bytes!("../../tests/images/palette.png"),
            include_bytes!("../../tests/images/photo.jpg"),
            include_bytes!("../../tests/images/progressive.jpg"),
            include_bytes!("../../tests/images/still.gif"),
            include_bytes!("../../tests/images/lossless.webp"),
            include_bytes!("../../tests/images/lossy.webp"),
        ],
    },
    #[cfg(feature = "embeddings")]
    Parser {
        check: weights_header,
        seeds: &[
            br#"{"w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}, "__metadata__": {"a": "b"}}"#,
            br#"{"a": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]},
                "bert.w": {"dtype": "BF16", "shape": [4, 1], "data_offsets": [1, 9]}}"#,
        ],
    },
]);

/// Checks that a body decodes the same however it is cut, in small steps, and as flate2's own reader decodes gzip. The
/// input is the `Content-Encoding`, and the body on the lines after it.
fn compressed_body(bytes: &[u8]) -> Option<()> {
    let (coding, body) = first_line_and_rest(bytes)?;
    let headers = HeaderMap::from_iter([(CONTENT_ENCODING, coding.parse().ok()?)]);
    // The outer `None` is for a body that is too long to follow, and the inner for one that is damaged.
    let decode = |piece: usize| {
        let mut decompressor = Decompressor::for_headers(&headers).ok()??;
        let (mut pieces, mut decoded) = (body.chunks(piece), Vec::new());
        while decoded.len() < 1 << 20 {
            match decompressor.step() {
                Ok(Step::Decoded(bytes)) => {
                    assert!(bytes.len() <= 32 << 10);
                    decoded.extend_from_slice(&bytes);
                }
                Ok(Step::NeedsInput) => decompressor.feed(pieces.next()),
                Ok(Step::End) => return Some(Some(decoded)),
                Err(_) => return Some(None),
            }
        }
        None
    };
    let decoded = decode(usize::MAX)?;
    assert_eq!(decoded, decode(1 + body.len() % 31)?);
    let mut expected = Vec::new();
    if coding == "gzip" && flate2::read::MultiGzDecoder::new(body).read_to_end(&mut expected).is_ok() {
        assert_eq!(decoded.as_ref()?, &expected);
    }
    decoded.map(drop)
}

/// Checks that another parser finds exactly one field, whatever its name and its value are.
fn multipart_field(bytes: &[u8]) -> Option<()> {
    let (text, mut multipart) = (str::from_utf8(bytes).ok()?, Multipart::new());
    multipart.add_text(text, None, text);
    let boundary = multer::parse_boundary(multipart.content_type(None).to_str().unwrap()).unwrap();
    let [Piece::Bytes(body)] = &multipart.finish().0[..] else { panic!("text alone is one piece") };
    let mut parser = multer::Multipart::new(stream::iter([Ok::<_, std::io::Error>(body.clone())]), boundary);
    let field = parser.next_field().now_or_never().unwrap().unwrap().unwrap();
    assert_eq!(field.headers().len(), 1);
    assert!(field.name() == Some(text) || text.contains(|c: char| c == '\\' || c.is_ascii_control()));
    assert_eq!(field.bytes().now_or_never().unwrap().unwrap(), bytes);
    assert!(parser.next_field().now_or_never().unwrap().unwrap().is_none());
    Some(())
}

/// Checks that a body which counts as text is unchanged, unless a charset or a byte-order mark says how to read it. The
/// input is the `Content-Type`, and the body on the lines after it.
fn labelled_text(bytes: &[u8]) -> Option<()> {
    let (media_type, body) = first_line_and_rest(bytes)?;
    let label = Label::of(&HeaderMap::from_iter([(CONTENT_TYPE, media_type.parse().ok()?)]));
    let (lossy, text) = (label.lossy_text(body), label.text(body)?);
    assert!(lossy.is_none_or(|lossy| lossy == text));
    let is_recoded = media_type.to_lowercase().contains("charset") || encoding_rs::Encoding::for_bom(body).is_some();
    assert!(is_recoded || text.as_bytes() == body);
    Some(())
}

/// Checks that no `Content-Disposition` names a file outside its directory, or one that a disk would refuse.
fn file_name(bytes: &[u8]) -> Option<()> {
    let headers = HeaderMap::from_iter([(CONTENT_DISPOSITION, HeaderValue::from_bytes(bytes).ok()?)]);
    let name = file_name::of_response(&headers, &"http://127.0.0.1:9".parse().unwrap(), &BTreeMap::new())?;
    let on_disk = disk_name_of(&name);
    assert!(!name.contains(['/', '\\']) && !on_disk.contains(char::is_control), "{name:?}");
    assert!((1..=255).contains(&on_disk.len()) && on_disk != "." && on_disk != "..", "{on_disk:?}");
    Some(())
}

/// Checks that an image which goes to a model has the start and the end of the format that it is labelled with.
fn image(bytes: &[u8]) -> Option<()> {
    let format = ImageBudget::of(Provider::Anthropic).admit(bytes).ok()?;
    let has = |part: &[u8]| memchr::memmem::find(bytes, part).is_some();
    assert!(match &*format.media_type() {
        "image/png" => bytes.starts_with(b"\x89PNG\r\n\x1a\n") && has(b"IDAT") && has(b"IEND"),
        "image/jpeg" => bytes.starts_with(b"\xff\xd8") && has(b"\xff\xda") && has(b"\xff\xd9"),
        "image/gif" => bytes.starts_with(b"GIF8") && has(b",") && has(b";"),
        _ => bytes.starts_with(b"RIFF") && u32::from_le_bytes(bytes[4..8].try_into().unwrap()) as usize <= bytes.len(),
    });
    Some(())
}

/// Checks that a safetensors header gives no more numbers than its file holds, and that a table's rows make it up.
#[cfg(feature = "embeddings")]
fn weights_header(header: &[u8]) -> Option<()> {
    let (file, data) = (tempfile::NamedTempFile::new().unwrap(), Vec::from_iter(0..64));
    std::fs::write(&file, [&(header.len() as u64).to_le_bytes(), header, &data].concat()).unwrap();
    let weights = crate::embed::local::weights::Weights::open(file.path()).ok()?;
    let (table, matrix) = (weights.locate("w").ok()?, weights.matrix("w").unwrap());
    assert!(matrix.numbers.len() <= data.len() / 2 && matrix.numbers.len().is_multiple_of(matrix.columns));
    let rows: Vec<_> = (0..).map_while(|index| weights.row(&table, index).ok()).flatten().collect();
    assert!(rows.is_empty() || rows == matrix.numbers);
    Some(())
}
