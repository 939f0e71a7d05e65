//! Reads libpq's password file, whose lines are `host:port:database:user:password`.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

/// The password of the first line that fits. `wanted` is the host, the port, the database and the user.
pub fn look_up(file: &Path, wanted: [&str; 4]) -> Option<String> {
    if fs::metadata(file).ok()?.permissions().mode() & 0o077 != 0 {
        tracing::warn!(file = %file.display(), "ignoring a password file that others can read; run `chmod 600` on it");
        return None;
    }
    let lines = fs::read(file).ok()?;
    String::from_utf8_lossy(&lines).lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let mut fields = fields(line).into_iter();
        let fits = wanted.iter().all(|wanted| fields.next().is_some_and(|field| field == "*" || field == *wanted));
        fields.next().filter(|_| fits)
    })
}

/// Splits a line at its colons. A backslash makes the next character part of the field.
fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            other => field.push(other),
        }
    }
    fields.push(field);
    fields
}
