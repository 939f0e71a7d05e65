//! Notices when SQLite's files are deleted, replaced or truncated.
//!
//! SQLite goes on committing to the files that it has open, whatever became of them, so the store looks at them before
//! and after every operation. The offsets are from sqlite.org's pages "Database File Format" and "WAL-mode File
//! Format".

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicI32, Ordering::Relaxed},
    },
};

use anyhow::ensure;
use sqlx::{AssertSqlSafe, Connection, SqliteConnection};

use super::{Error, Result};

const LOG_MAGIC: [u8; 3] = [0x37, 0x7f, 0x06];
const LOG_HEADER_BYTES: u64 = 32;
const FRAME_HEADER_BYTES: u64 = 24;

/// The database's three files, held open.
///
/// This has to outlive the connections: closing a file drops every lock that the process holds on it, SQLite's too.
pub struct SqliteFiles {
    main: WatchedFile,
    log: WatchedFile,
    log_index: WatchedFile,
    /// The main file as the last check found it. Once a check has found data lost, this holds that error for good.
    seen: Mutex<Result<MainFileState>>,
    /// The highest version that [`mark`] has returned to this process.
    last_mark: AtomicI32,
}

struct WatchedFile {
    path: PathBuf,
    file: File,
    device_and_inode: (u64, u64),
}

#[derive(Clone, Copy, Default)]
struct MainFileState {
    length: u64,
    application_id: u32,
    user_version: u32,
}

impl SqliteFiles {
    /// Opens the files. A connection must hold the database open, or its log would not exist.
    pub fn watch(main: &Path, mark: i32) -> io::Result<Self> {
        let files = Self {
            log: WatchedFile::open(sibling_file(main, "-wal"))?,
            log_index: WatchedFile::open(sibling_file(main, "-shm"))?,
            main: WatchedFile::open(std::path::absolute(main)?)?,
            seen: Mutex::new(Ok(MainFileState::default())),
            last_mark: mark.into(),
        };
        files.check().map_err(io::Error::other)?;
        Ok(files)
    }

    pub fn last_mark(&self) -> i32 {
        self.last_mark.load(Relaxed)
    }

    pub fn note_mark(&self, mark: i32) {
        self.last_mark.fetch_max(mark, Relaxed);
    }

    /// Fails if a file has been deleted, replaced, truncated or overwritten.
    pub fn check(&self) -> Result<()> {
        let mut seen = self.seen.lock().unwrap();
        let before = seen.clone()?;
        // A header that is read while SQLite writes it can be half old and half new, so a loss has to show twice.
        *seen = match self.compare(before).or_else(|_| self.compare(before)) {
            Ok(now) => Ok(now),
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(Error::lost(&error.to_string())),
            Err(error) => return Err(Error::new(format!("cannot read the database's files: {error}"))),
        };
        seen.clone().map(drop)
    }

    /// Reads the files and compares them with the last check. An error of the kind `InvalidData` means that data was
    /// lost.
    fn compare(&self, before: MainFileState) -> io::Result<MainFileState> {
        let (length, header) = (self.main.length()?, self.main.start::<72>()?);
        let number = |at: usize| u32::from_be_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]]);
        let page_bytes = match u16::from_be_bytes([header[16], header[17]]) {
            1 => 65_536,
            bytes => u64::from(bytes),
        };
        let now = MainFileState { length, application_id: number(68), user_version: number(60) };
        // `VACUUM` shrinks the file too, but says so in the header first.
        let is_cut = length < before.length && length < (u64::from(number(28)) * page_bytes).max(1);
        self.main.expect(!is_cut, "truncated")?;
        let is_in_wal_mode = header[18] == 2;
        let is_same = [0, now.application_id].contains(&before.application_id);
        self.main.expect(is_in_wal_mode && is_same && now.user_version >= before.user_version, "overwritten")?;

        self.log_index.length()?;
        let index = self.log_index.start::<48>()?;
        let frames = u64::from(u32::from_ne_bytes([index[16], index[17], index[18], index[19]]));
        // A commit to a truncated log makes it long again, with zeros where the earlier commits were.
        let is_whole = frames == 0
            || self.log.length()? >= LOG_HEADER_BYTES + frames * (FRAME_HEADER_BYTES + page_bytes)
                && self.log.start()? == LOG_MAGIC;
        // A checkpoint may have emptied the log in the meantime, which changes the index.
        self.log.expect(is_whole || self.log_index.start()? != index, "truncated")?;
        if frames == 0 {
            self.log.length()?;
        }
        Ok(now)
    }
}

impl WatchedFile {
    fn open(path: PathBuf) -> io::Result<Self> {
        let file = File::open(&path)?;
        let metadata = file.metadata()?;
        Ok(Self { path, file, device_and_inode: (metadata.dev(), metadata.ino()) })
    }

    /// The file's length. It fails unless the path still leads to the file that was opened.
    fn length(&self) -> io::Result<u64> {
        match fs::metadata(&self.path) {
            Ok(found) => {
                self.expect((found.dev(), found.ino()) == self.device_and_inode, "replaced").map(|()| found.len())
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                Err(self.loss("deleted or moved"))
            }
            Err(error) => Err(error),
        }
    }

    /// The first bytes, with zeros for those that the file lacks.
    fn start<const BYTES: usize>(&self) -> io::Result<[u8; BYTES]> {
        let mut bytes = [0; BYTES];
        self.file.read_at(&mut bytes, 0).map(|_| bytes)
    }

    fn expect(&self, holds: bool, otherwise: &str) -> io::Result<()> {
        if holds { Ok(()) } else { Err(self.loss(otherwise)) }
    }

    fn loss(&self, what: &str) -> io::Error {
        io::Error::new(ErrorKind::InvalidData, format!("{} was {what}", self.path.display()))
    }
}

/// Marks the main file's header, so that neither another database nor an older copy of this one passes for it. The
/// application id is chosen once, and the user version, which this returns, counts up.
pub async fn mark(connection: &mut SqliteConnection) -> sqlx::Result<i32> {
    let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
    let sql = "SELECT application_id, user_version FROM pragma_application_id, pragma_user_version";
    let (id, version): (i32, i32) = sqlx::query_as(sql).fetch_one(&mut *transaction).await?;
    let (id, version) = (if id == 0 { fastrand::i32(1..) } else { id }, version.saturating_add(1));
    let sql = format!("PRAGMA application_id = {id}; PRAGMA user_version = {version}");
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut *transaction).await?;
    transaction.commit().await.map(|()| version)
}

/// SQL for the database's id, which is null in a copy from before `mark`. This catches SQLite's own restore, which goes
/// through the log and so leaves no sign on the files.
pub fn database_id_since(mark: i32) -> String {
    format!("(SELECT {} FROM pragma_user_version WHERE user_version >= {mark})", database_id!(Sqlite))
}

/// Fails if there is a log but no main file. SQLite would delete that log, which holds the latest commits, and start an
/// empty database.
pub fn refuse_orphaned_log(main: &Path) -> anyhow::Result<()> {
    let (log, has_content) =
        (sibling_file(main, "-wal"), |file: &Path| fs::metadata(file).is_ok_and(|it| it.len() > 0));
    ensure!(
        !has_content(&log) || has_content(main),
        "it is missing or empty, but its log {} is there. Move the log aside, then restore a backup or start afresh",
        log.display()
    );
    Ok(())
}

/// The path of the log or of its index. If the main file is a link, SQLite keeps them beside the link's target.
fn sibling_file(main: &Path, suffix: &str) -> PathBuf {
    let mut path = fs::canonicalize(main).unwrap_or_else(|_| main.into()).into_os_string();
    path.push(suffix);
    path.into()
}
