//! A stream of events from the parser that `serde_yaml` itself uses.
//!
//! `serde_yaml` reads a whole document before it shows any of it, which takes quadratic time in the nesting, and it
//! tells no positions. Sharing its parser means that the two can never read a text differently.

use std::{ffi::CStr, marker::PhantomData, mem::MaybeUninit, ops::Range, slice};

/// What the parser has just read. `Open` and `Close` surround a mapping or a sequence, and a plain scalar is one with
/// no quotes or block marker. A flow collection is one in brackets.
pub enum ParserEvent {
    Scalar { text: String, is_plain: bool, anchor: Option<String> },
    Open { is_mapping: bool, is_flow: bool, anchor: Option<String> },
    Close,
    Alias(String),
}

/// Yields each event with its line and its bytes, and ends at the first syntax error.
pub struct ParserEvents<'a> {
    /// The parser is on the heap and never moves, because it points into itself.
    parser: *mut unsafe_libyaml::yaml_parser_t,
    text: PhantomData<&'a str>,
}

impl<'a> ParserEvents<'a> {
    pub fn new(text: &'a str) -> Self {
        let parser = Box::into_raw(Box::<unsafe_libyaml::yaml_parser_t>::new_uninit()).cast();
        // SAFETY: the first call initializes the allocation, and `text` outlives the parser.
        unsafe {
            assert!(unsafe_libyaml::yaml_parser_initialize(parser).ok);
            unsafe_libyaml::yaml_parser_set_encoding(parser, unsafe_libyaml::YAML_UTF8_ENCODING);
            unsafe_libyaml::yaml_parser_set_input_string(parser, text.as_ptr(), text.len() as u64);
        }
        Self { parser, text: PhantomData }
    }
}

impl Iterator for ParserEvents<'_> {
    type Item = (ParserEvent, usize, Range<usize>);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let mut raw = MaybeUninit::<unsafe_libyaml::yaml_event_t>::uninit();
            // SAFETY: a successful parse initializes the event, which is copied from and then deleted once.
            let (kind, line, bytes, event) = unsafe {
                if !unsafe_libyaml::yaml_parser_parse(self.parser, raw.as_mut_ptr()).ok {
                    return None;
                }
                let raw = raw.assume_init_mut();
                let bytes = raw.start_mark.index as usize..raw.end_mark.index as usize;
                let copied = (raw.type_, raw.start_mark.line as usize + 1, bytes, copy(raw));
                unsafe_libyaml::yaml_event_delete(raw);
                copied
            };
            match event {
                Some(event) => return Some((event, line, bytes)),
                None if matches!(kind, unsafe_libyaml::YAML_STREAM_END_EVENT | unsafe_libyaml::YAML_NO_EVENT) => {
                    return None;
                }
                None => {}
            }
        }
    }
}

impl Drop for ParserEvents<'_> {
    fn drop(&mut self) {
        // SAFETY: `new` made and initialized the box, and nothing else frees it.
        unsafe {
            unsafe_libyaml::yaml_parser_delete(self.parser);
            drop(Box::from_raw(self.parser));
        }
    }
}

/// Copies an event out of the parser, or returns `None` for a kind that `ParserEvent` has no variant for.
///
/// # Safety
/// `raw` came from `yaml_parser_parse` and has not been deleted.
unsafe fn copy(raw: &unsafe_libyaml::yaml_event_t) -> Option<ParserEvent> {
    // SAFETY: `type_` says which member of the union is set. Anchors are null or end in NUL.
    unsafe {
        let name =
            |anchor: *mut u8| (!anchor.is_null()).then(|| CStr::from_ptr(anchor.cast()).to_string_lossy().into());
        Some(match raw.type_ {
            unsafe_libyaml::YAML_SCALAR_EVENT => {
                let scalar = raw.data.scalar;
                ParserEvent::Scalar {
                    text: String::from_utf8_lossy(slice::from_raw_parts(scalar.value, scalar.length as usize)).into(),
                    is_plain: scalar.style == unsafe_libyaml::YAML_PLAIN_SCALAR_STYLE,
                    anchor: name(scalar.anchor),
                }
            }
            unsafe_libyaml::YAML_MAPPING_START_EVENT => ParserEvent::Open {
                is_mapping: true,
                is_flow: raw.data.mapping_start.style == unsafe_libyaml::YAML_FLOW_MAPPING_STYLE,
                anchor: name(raw.data.mapping_start.anchor),
            },
            unsafe_libyaml::YAML_SEQUENCE_START_EVENT => ParserEvent::Open {
                is_mapping: false,
                is_flow: raw.data.sequence_start.style == unsafe_libyaml::YAML_FLOW_SEQUENCE_STYLE,
                anchor: name(raw.data.sequence_start.anchor),
            },
            unsafe_libyaml::YAML_MAPPING_END_EVENT | unsafe_libyaml::YAML_SEQUENCE_END_EVENT => ParserEvent::Close,
            unsafe_libyaml::YAML_ALIAS_EVENT => ParserEvent::Alias(name(raw.data.alias.anchor)?),
            _ => return None,
        })
    }
}
