//! One file of a recording: an SQLite database of compressed records.
//!
//! It has a rollback journal and no write-ahead log, whose index would be mapped into memory. On a
//! hung disk a fault on that map holds the process's `mmap_lock`, which stops every thread that
//! allocates; on one that has turned read-only it is a SIGBUS.

use std::io;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use cgmeter_model::{Period, VERSION};
use rusqlite::config::DbConfig;
use rusqlite::limits::Limit;
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, params};
use serde_bytes::ByteBuf;

use super::definitions::host_name;
use super::group::{Entry, GROUP_INTERVALS, Group};
use super::page::{PackedInterval, Page, PageQuery};
use super::parts::journal_of;
use super::seal::Unsealed;
use super::strangers::NotARecording;
use crate::format::check_version;
use crate::limits::Limits;
use crate::{Block, Extent};

const APPLICATION_ID: i32 = i32::from_be_bytes(*b"cgmr");

/// The times have a table of their own, so that a search reads few of SQLite's pages, and damage to one
/// record hides no other. `first_id` is the id of the first interval of a [`Group`]. A record has
/// the id of its first interval.
const TABLES: &str = "
    CREATE TABLE intervals (id INTEGER PRIMARY KEY, first_id INTEGER NOT NULL,
        start_unix_ns INTEGER NOT NULL, end_unix_ns INTEGER NOT NULL);
    CREATE TABLE definitions (id INTEGER PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE records (id INTEGER PRIMARY KEY, data BLOB NOT NULL);";

/// A page ends with the record that takes it past this.
const PAGE_BYTES: usize = 2 << 20;

/// A commit locks readers out, and can take seconds on a saturated disk. A reader holds its lock for
/// milliseconds, unless it has been stopped.
const READER_BUSY_TIMEOUT: Duration = Duration::from_secs(10);
const WRITER_BUSY_TIMEOUT: Duration = Duration::from_secs(1);

/// The most that a page, and so any one blob, may take.
const MOST_PAGE_BYTES: usize = Limits::DEFAULT.packed_bytes();

/// Appends intervals to one file. After an error it must not be used again.
pub struct FileWriter {
    database: Connection,
    has_tables: bool,
    pub(super) group: Group,
    pub(super) unsealed: Unsealed,
}

pub struct FileReader(Connection);

/// A row of the table `intervals`.
struct IndexEntry {
    period: Period,
    id: i64,
    first_id: i64,
}

impl FileWriter {
    /// The file must exist, and be empty. It must not be a link.
    pub fn open(path: &Path) -> Result<Self> {
        // SQLite would also refuse a link among the folders above it.
        let folder = std::path::absolute(path)?.with_file_name("").canonicalize()?;
        let path = folder.join(path.file_name().unwrap_or_default());
        let database = connect(&path, OpenFlags::SQLITE_OPEN_NOFOLLOW)?;
        database.busy_timeout(WRITER_BUSY_TIMEOUT)?;
        Ok(Self {
            database,
            has_tables: false,
            group: Group::default(),
            unsealed: Unsealed::default(),
        })
    }

    /// When this returns, the blocks are on the disk. If it is cut short, none of them is.
    pub fn append(&mut self, blocks: &[Block]) -> Result<()> {
        if !self.has_tables {
            // A saved file gives back the room that sealing frees. An agent's part uses that again.
            self.database.pragma_update(None, "auto_vacuum", "FULL")?;
        }
        let entries = Vec::from_iter(blocks.iter().map(|block| self.group.add(block)));
        self.commit(&entries)?;
        self.seal()
    }

    /// Seals the last intervals too, which makes the file smaller. It is whole without this.
    pub fn finish(mut self) -> Result<()> {
        self.unsealed.finish();
        self.seal()
    }

    pub(super) fn seal(&mut self) -> Result<()> {
        self.unsealed.seal(&mut self.database, self.group.limits)
    }

    /// Like [`append`](Self::append), for entries that have already been added to the group.
    pub(super) fn commit(&mut self, entries: &[Entry]) -> Result<()> {
        let transaction = self.database.transaction()?;
        if !std::mem::replace(&mut self.has_tables, true) {
            transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
            transaction.pragma_update(None, "user_version", VERSION)?;
            transaction.execute_batch(TABLES)?;
        }
        for Entry { id, first_id, period, definitions, record, size: _ } in entries {
            if !definitions.is_empty() {
                transaction
                    .execute("INSERT INTO definitions VALUES (?, ?)", params![id, definitions])?;
            }
            transaction.execute("INSERT INTO records VALUES (?, ?)", params![id, &**record])?;
            let [start, end] = sql_integers(*period);
            transaction.execute(
                "INSERT INTO intervals VALUES (?, ?, ?, ?)",
                [*id, *first_id, start, end],
            )?;
        }
        transaction.commit()?;
        entries.iter().for_each(|entry| self.unsealed.add(entry));
        Ok(())
    }
}

impl FileReader {
    /// `None` if the file is empty, as it is until the first commit, or has just been removed to make room.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        match path.metadata() {
            Err(err) if err.kind() == io::ErrorKind::NotFound => return Ok(None),
            metadata => ensure!(metadata.map_err(with_remedy)?.is_file(), NotARecording::Foreign),
        }
        // SQLite would wait for ever to open a FIFO.
        let is_special = |journal: std::fs::Metadata| !journal.is_file();
        ensure!(
            !journal_of(path).metadata().is_ok_and(is_special),
            "its journal is not a regular file"
        );
        // This asks for permission without opening the file. Closing a descriptor of our own would drop
        // the POSIX locks that SQLite holds on it in this process.
        rustix::fs::accessat(
            rustix::fs::CWD,
            path,
            rustix::fs::Access::READ_OK,
            rustix::fs::AtFlags::EACCESS,
        )
        .map_err(|errno| with_remedy(errno.into()))?;
        // It is opened for writing if it may be, so that a commit that was cut short can be rolled back.
        let database = connect(path, OpenFlags::empty())?;
        database.busy_timeout(READER_BUSY_TIMEOUT)?;
        database.set_limit(Limit::SQLITE_LIMIT_LENGTH, MOST_PAGE_BYTES as i32)?;
        // A view in a foreign file could run for ever.
        database.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
        // Without this, none of a file is read if its end is missing.
        database.set_db_config(DbConfig::SQLITE_DBCONFIG_WRITABLE_SCHEMA, true)?;
        let pragma = |name| {
            database
                .pragma_query_value(None, name, |row| row.get::<_, i64>(0))
                .map_err(|err| in_plain_words(err, path))
        };
        if pragma("application_id")? != i64::from(APPLICATION_ID) {
            ensure!(path.metadata()?.len() == 0, NotARecording::Foreign);
            return Ok(None);
        }
        check_version(pragma("user_version")?)?;
        Ok(Some(Self(database)))
    }

    /// The extent of the file's intervals, up to the first whose times cannot be read.
    pub fn extent(&self) -> Result<Option<Extent>> {
        // A saved file may be of several hosts. One's first group does not start as another's ends.
        let may_share_a_host = |earlier: &IndexEntry, later: &IndexEntry| {
            earlier.first_id == later.first_id
                || earlier.period.end_unix_ns == later.period.start_unix_ns
        };
        let index = self.index()?;
        let extents = index.chunk_by(may_share_a_host).filter_map(|run| {
            let host = self.definitions(run[0].first_id).and_then(|gzip| host_name(&gzip));
            Extent::of(host, &Vec::from_iter(run.iter().map(|entry| entry.period)))
        });
        Ok(extents.reduce(Extent::followed_by))
    }

    /// The periods of the same intervals.
    pub fn periods(&self) -> Result<Vec<Period>> {
        Ok(self.index()?.iter().map(|entry| entry.period).collect())
    }

    fn index(&self) -> Result<Vec<IndexEntry>> {
        let mut select = self.0.prepare(
            "SELECT start_unix_ns, end_unix_ns, id, first_id FROM intervals ORDER BY id",
        )?;
        let mut entries = select.query_map([], IndexEntry::of)?;
        let first = entries.next().transpose()?;
        Ok(first.into_iter().chain(entries.map_while(Result::ok)).collect())
    }

    /// The first intervals of this file that `query` asks for, all of one group.
    pub fn page(&self, query: PageQuery) -> Result<Option<Page>> {
        let mut select = self.0.prepare(
            "SELECT start_unix_ns, end_unix_ns, id, first_id FROM intervals
             WHERE end_unix_ns > ? AND start_unix_ns < ? AND id > ? ORDER BY id",
        )?;
        let [start, end] = sql_integers(query.period);
        let mut entries = select.query_map([start, end, query.after], IndexEntry::of)?;
        let Some(first) = entries.next().transpose()? else { return Ok(None) };
        let first_id = first.first_id;
        // An error after the first entry only ends this page. The next page meets it again, and reports it.
        let rest = entries.map_while(Result::ok).take_while(|entry| entry.first_id == first_id);
        let mut page = Page::default();
        let mut bytes = 0;
        let mut last_record_id = None;
        for IndexEntry { period, id, .. } in std::iter::once(first).chain(rest) {
            let untried_id =
                page.intervals.last().map_or(first_id, |last| last.id.saturating_add(1));
            let record_id = self.last_record_among(untried_id..=id).or(last_record_id);
            let mut packed = PackedInterval::new(id, period);
            packed.shares_record = record_id.is_some() && record_id == last_record_id;
            last_record_id = record_id;
            if bytes > PAGE_BYTES && !packed.shares_record {
                break;
            }
            if let Some(record_id) = record_id {
                packed.position = id.abs_diff(record_id) as usize;
                if !packed.shares_record {
                    let select = "SELECT data FROM records WHERE id = ?";
                    packed.record = self.blob(select, record_id).unwrap_or_default();
                }
            }
            bytes += packed.record.len() + size_of::<PackedInterval>();
            page.intervals.push(packed);
            if query.is_for_one || page.intervals.len() as i64 == GROUP_INTERVALS {
                break;
            }
        }
        let last_id = page.intervals.last().map_or(first_id, |last| last.id);
        if let Some(first) = self.definitions(first_id) {
            let later = (first_id..=last_id).skip(1).take(GROUP_INTERVALS as usize);
            let all = [first].into_iter().chain(later.filter_map(|id| self.definitions(id)));
            for definitions in all {
                bytes += definitions.len();
                if bytes > MOST_PAGE_BYTES {
                    break;
                }
                page.definitions.push(definitions);
            }
        }
        Ok(Some(page))
    }

    /// The last of these ids that a record has. Each is tried by itself, since a search for the
    /// greatest would also read the next record's page, and fail if that is damaged.
    fn last_record_among(&self, ids: RangeInclusive<i64>) -> Option<i64> {
        let mut select = self.0.prepare("SELECT 1 FROM records WHERE id = ?").ok()?;
        ids.rev().take(GROUP_INTERVALS as usize).find(|id| select.exists([id]).unwrap_or(false))
    }

    fn definitions(&self, id: i64) -> Option<ByteBuf> {
        self.blob("SELECT data FROM definitions WHERE id = ?", id)
    }

    fn blob(&self, select: &str, id: i64) -> Option<ByteBuf> {
        self.0.query_row(select, [id], |row| row.get::<_, Vec<u8>>(0)).ok().map(ByteBuf::from)
    }
}

/// Removes the intervals that ended more than `kept` before the file's last one did, by their lengths.
/// The file stays as large as it is, and a sealed record stays until none of it is wanted.
pub fn trim(path: &Path, kept: Duration) -> Result<()> {
    let Some(mut file) = FileReader::open(path)? else { return Ok(()) };
    let mut later = Duration::ZERO;
    let wanted = file.index()?.into_iter().rev().take_while(|entry| {
        let is_wanted = later <= kept;
        later += Duration::from_nanos(entry.period.ns());
        is_wanted
    });
    let Some(first) = wanted.last() else { return Ok(()) };
    let first_record_id = file.last_record_among(first.first_id..=first.id).unwrap_or(first.id);
    let transaction = file.0.transaction()?;
    transaction.execute("DELETE FROM intervals WHERE id < ?", [first.id])?;
    transaction.execute("DELETE FROM records WHERE id < ?", [first_record_id])?;
    transaction.execute("DELETE FROM definitions WHERE id < ?", [first.first_id])?;
    Ok(transaction.commit()?)
}

impl IndexEntry {
    fn of(row: &Row<'_>) -> rusqlite::Result<Self> {
        let time = |column| row.get::<_, i64>(column).map(|ns| ns.max(0).cast_unsigned());
        Ok(Self { period: Period::new(time(0)?, time(1)?), id: row.get(2)?, first_id: row.get(3)? })
    }
}

/// Adds advice to an error that says that permission is denied.
pub fn with_remedy(err: io::Error) -> anyhow::Error {
    match err.kind() {
        io::ErrorKind::PermissionDenied => {
            anyhow!("{err}; use sudo, or give --from the agent's address")
        }
        _ => err.into(),
    }
}

/// Opens the file by its absolute path, as SQLite could take a relative one for a URI, or for `:memory:`.
fn connect(path: &Path, more_flags: OpenFlags) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX | more_flags;
    Ok(Connection::open_with_flags(std::path::absolute(path)?, flags)?)
}

fn in_plain_words(err: rusqlite::Error, path: &Path) -> anyhow::Error {
    match err.sqlite_error_code() {
        Some(ErrorCode::NotADatabase) => NotARecording::of(path).into(),
        Some(ErrorCode::ReadOnly) => anyhow!(
            "its last write was cut short, and only its owner can undo that; start the agent, or read a copy of the folder"
        ),
        _ => anyhow!("{err}"),
    }
}

fn sql_integers(period: Period) -> [i64; 2] {
    [period.start_unix_ns, period.end_unix_ns].map(|ns| ns.try_into().unwrap_or(i64::MAX))
}
