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

/// The times are apart from the records, so that a search reads few pages and damage to a record hides no other.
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
const READER_PATIENCE: Duration = Duration::from_secs(10);
const WRITER_PATIENCE: Duration = Duration::from_secs(1);

const FOREIGN: &str = "it is not a cgmeter recording";

/// After an error it must not be used again.
pub struct FileWriter {
    database: Connection,
    last_id: i64,
    group: Group,
}

/// The intervals that share their definitions.
#[derive(Default)]
struct Group {
    first_id: i64,
    schema: Option<Arc<Schema>>,
    workloads: HashSet<u64>,
}

pub struct FileReader(Connection);

impl FileWriter {
    /// The file must be there, and empty.
    pub fn open(path: &Path) -> Result<Self> {
        let database = connect(path)?;
        database.busy_timeout(WRITER_PATIENCE)?;
        Ok(Self { database, last_id: 0, group: Group::default() })
    }

    /// When it returns, they are on the disk. If it is cut short, none of them is.
    pub fn append(&mut self, blocks: &[Block]) -> Result<()> {
        let transaction = self.database.transaction()?;
        if self.last_id == 0 {
            transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
            transaction.pragma_update(None, "user_version", VERSION)?;
            transaction.execute_batch(TABLES)?;
        }
        for block in blocks {
            self.last_id += 1;
            let (id, definitions) = (self.last_id, self.group.define(self.last_id, block));
            if !definitions.is_empty() {
                transaction
                    .execute("INSERT INTO definitions VALUES (?, ?)", params![id, definitions])?;
            }
            transaction
                .execute("INSERT INTO records VALUES (?, ?)", params![id, &*block.record])?;
            let [start, end] = integers(block.period);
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
        if self.schema.as_ref() != Some(&block.schema) || id - self.first_id >= GROUP_INTERVALS {
            *self = Self { first_id: id, schema: Some(block.schema.clone()), ..Self::default() };
            records.extend([Record::Version(VERSION), Record::Schema(block.schema.clone())]);
        }
        let new = block.workloads.iter().filter(|(number, _)| self.workloads.insert(*number));
        records.extend(Record::of_workloads(&Vec::from_iter(new.cloned())));
        records.iter().flat_map(Record::encode).collect()
    }
}

impl FileReader {
    /// `None` if it is empty, as it is until the first commit, or has just been removed to make room.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        match path.metadata() {
            Err(err) if err.kind() == io::ErrorKind::NotFound => return Ok(None),
            metadata => ensure!(metadata.map_err(with_remedy)?.is_file(), FOREIGN),
        }
        // To open it ourselves would drop the locks that SQLite holds in this process.
        rustix::fs::accessat(
            rustix::fs::CWD,
            path,
            rustix::fs::Access::READ_OK,
            rustix::fs::AtFlags::EACCESS,
        )
        .map_err(|errno| with_remedy(errno.into()))?;
        // It is opened for writing if it may be, so that a commit that was cut short can be rolled back.
        let database = connect(path)?;
        database.busy_timeout(READER_PATIENCE)?;
        database.set_limit(Limit::SQLITE_LIMIT_LENGTH, MOST_RECORD_BYTES as i32)?;
        // A view in a foreign file could run for ever.
        database.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
        // Without this, none of a file is read if its end is missing.
        database.set_db_config(DbConfig::SQLITE_DBCONFIG_WRITABLE_SCHEMA, true)?;
        let pragma = |name| {
            database.pragma_query_value(None, name, |row| row.get::<_, i64>(0)).map_err(explained)
        };
        if pragma("application_id")? != i64::from(APPLICATION_ID) {
            ensure!(path.metadata()?.len() == 0, FOREIGN);
            return Ok(None);
        }
        match pragma("user_version")? {
            version if version == i64::from(VERSION) => Ok(Some(Self(database))),
            version => bail!(
                "it is of version {version}, and this cgmeter reads version {VERSION}; use a newer one"
            ),
        }
    }

    /// As far as it can be read.
    pub fn extent(&self) -> Result<Option<Extent>> {
        let mut select =
            self.0.prepare("SELECT start_unix_ns, end_unix_ns FROM intervals ORDER BY id")?;
        let mut periods = select.query_map([], period)?;
        let first = periods.next().transpose()?;
        Ok(Extent::of(first.into_iter().chain(periods.map_while(Result::ok))))
    }

    /// The first intervals after the id `after` that overlap `wanted`, all of one group.
    pub fn page(&self, wanted: Period, after: i64) -> Result<Option<Page>> {
        let mut select = self.0.prepare(
            "SELECT start_unix_ns, end_unix_ns, id, first_id FROM intervals
             WHERE end_unix_ns > ? AND start_unix_ns < ? AND id > ? ORDER BY id",
        )?;
        let [start, end] = integers(wanted);
        let mut found = select
            .query_map([start, end, after], |row| Ok((period(row)?, row.get(2)?, row.get(3)?)))?;
        // The next page meets a later error again, and reports it.
        let Some(first @ (_, _, first_id)) = found.next().transpose()? else { return Ok(None) };
        let (mut page, mut bytes) = (Page::default(), 0);
        for (period, id, _) in
            [first].into_iter().chain(found.map_while(Result::ok).take_while(|it| it.2 == first_id))
        {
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

pub fn with_remedy(err: io::Error) -> anyhow::Error {
    match err.kind() {
        io::ErrorKind::PermissionDenied => {
            anyhow!("{err}; use sudo, or give --from the agent's address")
        }
        _ => err.into(),
    }
}

/// A relative path could be taken for a URI, or for `:memory:`.
fn connect(path: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    Ok(Connection::open_with_flags(std::path::absolute(path)?, flags)?)
}

fn explained(err: rusqlite::Error) -> anyhow::Error {
    match err.sqlite_error_code() {
        Some(ErrorCode::NotADatabase) => anyhow!(FOREIGN),
        Some(ErrorCode::ReadOnly) => anyhow!(
            "its last write was cut short, and only its owner can undo that; start the agent, or read a copy of the folder"
        ),
        _ => anyhow!("{err}"),
    }
}

fn period(row: &Row<'_>) -> rusqlite::Result<Period> {
    let time = |column| row.get::<_, i64>(column).map(|ns| ns.max(0).cast_unsigned());
    Ok(Period::new(time(0)?, time(1)?))
}

fn integers(period: Period) -> [i64; 2] {
    [period.start_unix_ns, period.end_unix_ns].map(|ns| ns.try_into().unwrap_or(i64::MAX))
}
