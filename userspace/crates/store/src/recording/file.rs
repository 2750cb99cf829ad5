//! One file of a recording: an SQLite database of compressed records.
//!
//! It has a rollback journal and no write-ahead log, whose index would be mapped into memory. On a
//! hung disk a fault on that map holds the process's `mmap_lock`, which stops every thread that
//! allocates; on one that has turned read-only it is a SIGBUS.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use cgmeter_model::{Period, Schema, VERSION};
use foldhash::HashSet;
use rusqlite::config::DbConfig;
use rusqlite::limits::Limit;
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, params};
use serde_bytes::ByteBuf;

use super::page::{PackedInterval, Page};
use crate::format::{MOST_RECORD_BYTES, Record};
use crate::{Block, Extent};

const APPLICATION_ID: i32 = i32::from_be_bytes(*b"cgmr");

/// The times have a table of their own, so that a search reads few of SQLite's pages, and damage to one
/// record hides no other. `first_id` is the id of the first interval of a [`Group`].
const TABLES: &str = "
    CREATE TABLE intervals (id INTEGER PRIMARY KEY, first_id INTEGER NOT NULL,
        start_unix_ns INTEGER NOT NULL, end_unix_ns INTEGER NOT NULL);
    CREATE TABLE definitions (id INTEGER PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE records (id INTEGER PRIMARY KEY, data BLOB NOT NULL);";

/// After this many intervals the schema and the workloads are written anew. That bounds what a reader
/// must load for one interval, and what damage to them can cost.
const GROUP_INTERVALS: i64 = 60;

/// A page ends with the record that takes it past this.
const PAGE_BYTES: usize = 2 << 20;

/// A commit locks readers out, and can take seconds on a saturated disk. A reader holds its lock for
/// milliseconds, unless it has been stopped.
const READER_BUSY_TIMEOUT: Duration = Duration::from_secs(10);
const WRITER_BUSY_TIMEOUT: Duration = Duration::from_secs(1);

const NOT_A_RECORDING: &str = "it is not a cgmeter recording";

/// Appends intervals to one file. After an error it must not be used again.
pub struct FileWriter {
    database: Connection,
    last_id: i64,
    group: Group,
}

/// A run of intervals that share their definitions: the records of the schema and of the workloads.
#[derive(Default)]
struct Group {
    first_id: i64,
    schema: Option<Arc<Schema>>,
    workloads: HashSet<u64>,
}

pub struct FileReader(Connection);

/// A row of the table `intervals`.
struct IndexEntry {
    period: Period,
    id: i64,
    first_id: i64,
}

impl FileWriter {
    /// The file must exist, and be empty.
    pub fn open(path: &Path) -> Result<Self> {
        let database = connect(path)?;
        database.busy_timeout(WRITER_BUSY_TIMEOUT)?;
        Ok(Self { database, last_id: 0, group: Group::default() })
    }

    /// When this returns, the blocks are on the disk. If it is cut short, none of them is.
    pub fn append(&mut self, blocks: &[Block]) -> Result<()> {
        let transaction = self.database.transaction()?;
        if self.last_id == 0 {
            transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
            transaction.pragma_update(None, "user_version", VERSION)?;
            transaction.execute_batch(TABLES)?;
        }
        for block in blocks {
            self.last_id += 1;
            let id = self.last_id;
            let definitions = self.group.define(id, block);
            if !definitions.is_empty() {
                transaction
                    .execute("INSERT INTO definitions VALUES (?, ?)", params![id, definitions])?;
            }
            transaction
                .execute("INSERT INTO records VALUES (?, ?)", params![id, &*block.record])?;
            let [start, end] = sql_integers(block.period);
            transaction.execute(
                "INSERT INTO intervals VALUES (?, ?, ?, ?)",
                [id, self.group.first_id, start, end],
            )?;
        }
        Ok(transaction.commit()?)
    }
}

impl Group {
    /// The records that `block` needs and the group lacks. It may start a new group.
    fn define(&mut self, id: i64, block: &Block) -> Vec<u8> {
        let mut records = Vec::new();
        let has_new_schema = self.schema.as_ref() != Some(&block.schema);
        let is_full = id - self.first_id >= GROUP_INTERVALS;
        if has_new_schema || is_full {
            *self = Self { first_id: id, schema: Some(block.schema.clone()), ..Self::default() };
            records.extend([Record::Version(VERSION), Record::Schema(block.schema.clone())]);
        }
        let mut new_workloads = Vec::new();
        for (number, workload) in &block.workloads {
            if self.workloads.insert(*number) {
                new_workloads.push((*number, workload.clone()));
            }
        }
        records.extend(Record::of_workloads(&new_workloads));
        records.iter().flat_map(Record::encode).collect()
    }
}

impl FileReader {
    /// `None` if the file is empty, as it is until the first commit, or has just been removed to make room.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        match path.metadata() {
            Err(err) if err.kind() == io::ErrorKind::NotFound => return Ok(None),
            metadata => ensure!(metadata.map_err(with_remedy)?.is_file(), NOT_A_RECORDING),
        }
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
        let database = connect(path)?;
        database.busy_timeout(READER_BUSY_TIMEOUT)?;
        database.set_limit(Limit::SQLITE_LIMIT_LENGTH, MOST_RECORD_BYTES as i32)?;
        // A view in a foreign file could run for ever.
        database.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
        // Without this, none of a file is read if its end is missing.
        database.set_db_config(DbConfig::SQLITE_DBCONFIG_WRITABLE_SCHEMA, true)?;
        let pragma = |name| {
            database
                .pragma_query_value(None, name, |row| row.get::<_, i64>(0))
                .map_err(in_plain_words)
        };
        if pragma("application_id")? != i64::from(APPLICATION_ID) {
            ensure!(path.metadata()?.len() == 0, NOT_A_RECORDING);
            return Ok(None);
        }
        match pragma("user_version")? {
            version if version == i64::from(VERSION) => Ok(Some(Self(database))),
            version => bail!(
                "it is of version {version}, and this cgmeter reads version {VERSION}; use a newer one"
            ),
        }
    }

    /// The extent of the file's intervals, up to the first whose times cannot be read.
    pub fn extent(&self) -> Result<Option<Extent>> {
        let mut select =
            self.0.prepare("SELECT start_unix_ns, end_unix_ns FROM intervals ORDER BY id")?;
        let mut periods = select.query_map([], period_of)?;
        let first = periods.next().transpose()?;
        Ok(Extent::of(first.into_iter().chain(periods.map_while(Result::ok))))
    }

    /// The first intervals after the id `after` that overlap `wanted`, all of one group.
    pub fn page(&self, wanted: Period, after: i64) -> Result<Option<Page>> {
        let mut select = self.0.prepare(
            "SELECT start_unix_ns, end_unix_ns, id, first_id FROM intervals
             WHERE end_unix_ns > ? AND start_unix_ns < ? AND id > ? ORDER BY id",
        )?;
        let [start, end] = sql_integers(wanted);
        let mut entries = select.query_map([start, end, after], |row| {
            Ok(IndexEntry { period: period_of(row)?, id: row.get(2)?, first_id: row.get(3)? })
        })?;
        let Some(first) = entries.next().transpose()? else { return Ok(None) };
        let first_id = first.first_id;
        // An error after the first entry only ends this page. The next page meets it again, and reports it.
        let rest = entries.map_while(Result::ok).take_while(|entry| entry.first_id == first_id);
        let mut page = Page::default();
        let mut bytes = 0;
        for IndexEntry { period, id, .. } in std::iter::once(first).chain(rest) {
            let record = self.blob("SELECT data FROM records WHERE id = ?", id).unwrap_or_default();
            bytes += record.len() + size_of::<PackedInterval>();
            page.intervals.push(PackedInterval { id, period, record });
            if bytes > PAGE_BYTES {
                break;
            }
        }
        let last_id = page.intervals.last().map_or(first_id, |last| last.id);
        let definitions = |id| self.blob("SELECT data FROM definitions WHERE id = ?", id);
        if let Some(first) = definitions(first_id) {
            let later = (first_id..=last_id).skip(1).take(GROUP_INTERVALS as usize);
            page.definitions = [first].into_iter().chain(later.filter_map(definitions)).collect();
        }
        Ok(Some(page))
    }

    fn blob(&self, select: &str, id: i64) -> Option<ByteBuf> {
        self.0.query_row(select, [id], |row| row.get::<_, Vec<u8>>(0)).ok().map(ByteBuf::from)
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
fn connect(path: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    Ok(Connection::open_with_flags(std::path::absolute(path)?, flags)?)
}

fn in_plain_words(err: rusqlite::Error) -> anyhow::Error {
    match err.sqlite_error_code() {
        Some(ErrorCode::NotADatabase) => anyhow!(NOT_A_RECORDING),
        Some(ErrorCode::ReadOnly) => anyhow!(
            "its last write was cut short, and only its owner can undo that; start the agent, or read a copy of the folder"
        ),
        _ => anyhow!("{err}"),
    }
}

/// The period in the first two columns of a row.
fn period_of(row: &Row<'_>) -> rusqlite::Result<Period> {
    let time = |column| row.get::<_, i64>(column).map(|ns| ns.max(0).cast_unsigned());
    Ok(Period::new(time(0)?, time(1)?))
}

fn sql_integers(period: Period) -> [i64; 2] {
    [period.start_unix_ns, period.end_unix_ns].map(|ns| ns.try_into().unwrap_or(i64::MAX))
}
