//! Finds the bytes of SQLite's main file that hold no data, by sqlite.org's page "Database File Format".
//!
//! Nothing here writes. Whatever does not look as that page says yields no bytes, so a file that changes while it is
//! read gives wrong answers but no panic.

use std::{collections::HashMap, fs::File, io, ops::Range, os::unix::fs::FileExt};

const FILE_HEADER_BYTES: usize = 100;
const INTERIOR_PAGES: [u8; 2] = [2, 5];
const INDEX_LEAF: u8 = 10;
const TABLE_LEAF: u8 = 13;
/// An overflow page starts with a page number. Below this, that number's first byte is no b-tree page's type.
const MAX_PAGES: u32 = 1 << 25;

/// The main file at one moment.
pub struct Pages<'a> {
    file: &'a File,
    page_bytes: usize,
    pub count: u32,
    /// The pages of the free list, each with how many bytes at its start the list itself uses.
    free: HashMap<u32, usize>,
}

impl<'a> Pages<'a> {
    /// Returns `None` for a file whose pages cannot be told apart by their first byte, or that an extension has a
    /// share in: one with `auto_vacuum`, with reserved bytes, or with very many pages.
    pub fn read(file: &'a File) -> io::Result<Option<Self>> {
        let mut header = [0; FILE_HEADER_BYTES];
        file.read_exact_at(&mut header, 0)?;
        let (page_bytes, count) = (usize::from(u16::from_be_bytes([header[16], header[17]])), u32_at(&header, 28));
        let is_count_valid = header[24..28] == header[92..96];
        if page_bytes < 512 || header[20] != 0 || u32_at(&header, 52) != 0 || count >= MAX_PAGES || !is_count_valid {
            return Ok(None);
        }
        let (mut pages, mut trunk) = (Self { file, page_bytes, count, free: HashMap::new() }, u32_at(&header, 32));
        while trunk != 0 && !pages.free.contains_key(&trunk) {
            let page = pages.page(trunk)?;
            let used = (8 + 4 * u32_at(&page, 4) as usize).min(page_bytes);
            pages.free.extend((8..used).step_by(4).map(|at| (u32_at(&page, at), 0)).chain([(trunk, used)]));
            trunk = u32_at(&page, 0);
        }
        if pages.free.len() != u32_at(&header, 36) as usize {
            return Err(io::Error::other("its list of free pages is damaged"));
        }
        Ok(Some(pages))
    }

    pub fn free_pages(&self) -> Vec<u32> {
        let mut pages = Vec::from_iter(self.free.keys().copied());
        pages.sort_unstable();
        pages
    }

    /// The places in the file that hold no data and are not all zeros: on this page, and at the ends of its long rows.
    pub fn leftovers(&self, number: u32) -> io::Result<Vec<Range<u64>>> {
        let page = self.page(number)?;
        if let Some(used) = self.free.get(&number) {
            return Ok(Vec::from_iter(self.unless_zeros(number, &page, *used..self.page_bytes)));
        }
        let Some(tree) = TreePage::parse(&page, if number == 1 { FILE_HEADER_BYTES } else { 0 }) else {
            return Ok(Vec::new());
        };
        let mut found = Vec::from_iter(tree.unused.into_iter().filter_map(|it| self.unless_zeros(number, &page, it)));
        for (first, bytes) in tree.rows.into_iter().filter_map(|row| overflow_with_tail(&page, row)) {
            found.extend(self.tail_of(first, bytes)?);
        }
        Ok(found)
    }

    /// What follows `bytes` bytes in the chain of overflow pages that starts at `number`.
    fn tail_of(&self, mut number: u32, mut bytes: usize) -> io::Result<Option<Range<u64>>> {
        while (2..=self.count).contains(&number) && !self.free.contains_key(&number) {
            let page = self.page(number)?;
            let next = u32_at(&page, 0);
            if 4 + bytes <= self.page_bytes {
                return Ok(self.unless_zeros(number, &page, 4 + bytes..self.page_bytes).filter(|_| next == 0));
            }
            (number, bytes) = (next, bytes - (self.page_bytes - 4));
        }
        Ok(None)
    }

    fn unless_zeros(&self, number: u32, page: &[u8], range: Range<usize>) -> Option<Range<u64>> {
        let (start, bytes) = (self.offset(number), page.get(range.clone())?);
        let is_zeros = bytes.first().is_none_or(|first| *first == 0 && bytes[1..] == bytes[..bytes.len() - 1]);
        (!is_zeros).then(|| start + range.start as u64..start + range.end as u64)
    }

    fn offset(&self, number: u32) -> u64 {
        u64::from(number.saturating_sub(1)) * self.page_bytes as u64
    }

    /// A page past the file's end is all zeros.
    fn page(&self, number: u32) -> io::Result<Vec<u8>> {
        let mut page = vec![0; self.page_bytes];
        self.file.read_at(&mut page, self.offset(number)).map(|_| page)
    }
}

struct TreePage {
    /// The gap before the cells, and the free blocks among them.
    unused: Vec<Range<usize>>,
    /// Where each row starts, on a leaf of a table.
    rows: Vec<usize>,
}

impl TreePage {
    fn parse(page: &[u8], header: usize) -> Option<Self> {
        let short = |at: usize| Some(usize::from(u16::from_be_bytes(*page.get(at..)?.first_chunk()?)));
        let pointers = match page[header] {
            INDEX_LEAF | TABLE_LEAF => header + 8,
            kind if INTERIOR_PAGES.contains(&kind) => header + 12,
            _ => return None,
        };
        let gap = pointers + 2 * short(header + 3)?..short(header + 5)?;
        let cells: Vec<_> = (pointers..gap.start).step_by(2).map(short).collect::<Option<_>>()?;
        if gap.start > gap.end || cells.iter().any(|cell| !(gap.end..page.len()).contains(cell)) {
            return None;
        }
        let (mut block, mut end, mut unused) = (short(header + 1)?, gap.end, vec![gap]);
        while block != 0 {
            let size = short(block + 2).filter(|size| block >= end && *size >= 4)?;
            // A free block starts with the place of the next one, and its own size.
            unused.push(block + 4..block + size);
            (block, end) = (short(block)?, block + size);
        }
        Some(Self { unused, rows: if page[header] == TABLE_LEAF { cells } else { Vec::new() } })
    }
}

/// The first overflow page of the row that starts at `at`, and how many bytes overflow, if they leave their last page
/// partly unused.
fn overflow_with_tail(page: &[u8], at: usize) -> Option<(u32, usize)> {
    let (size, at) = varint(page, at)?;
    let (_row_id, at) = varint(page, at)?;
    let (most_local, least_local) = (page.len() - 35, (page.len() - 12) * 32 / 255 - 23);
    let size = usize::try_from(size).ok().filter(|size| (most_local + 1..=i32::MAX as usize).contains(size))?;
    // SQLite keeps as much on the leaf as makes the overflow fill whole pages, unless that is more than fits.
    let fills_its_pages = least_local + (size - least_local) % (page.len() - 4) <= most_local;
    let first = u32::from_be_bytes(*page.get(at + least_local..)?.first_chunk()?);
    (!fills_its_pages).then_some((first, size - least_local))
}

/// A number of one to nine bytes, and where it ends.
fn varint(page: &[u8], start: usize) -> Option<(u64, usize)> {
    let mut number = 0;
    for at in start..start + 8 {
        number = number << 7 | u64::from(page.get(at)? & 0x7f);
        if page[at] < 0x80 {
            return Some((number, at + 1));
        }
    }
    Some((number << 8 | u64::from(*page.get(start + 8)?), start + 9))
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}
