//! Reed-Solomon parity over the checkpoints of a group of nodes, which survives the loss of any one.
//!
//! Each member deals its chunks out among the others, by their ids. A member lays those that it is dealt in rows, with
//! one chunk of each other member and of about the same length, and keeps each row's parity. That is a chunk in an
//! ordinary store, whose body lists the rows. So parity does not depend on where in its packs a member has a chunk.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};

use crate::chain::{Chain, find_manifest};
use crate::{
    Access, CheckpointId, ChunkId, Entry, Error, Label, Reader, Result, Source, Sources, Store, Supply, Take, Tap,
    lock, on_threads,
};

/// Where one checkpoint may be.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Copies {
    pub sources: Sources,
    pub label: Label,
}

/// Two or more members, in an order that all agree on.
#[derive(Clone)]
pub struct Group {
    /// Each member's own checkpoint.
    pub members: Vec<Copies>,
    /// The parity that each member keeps.
    pub holders: Vec<Copies>,
}

#[derive(Encode, Decode)]
struct Table {
    /// Those of the members, but for the holder's own.
    #[n(0)]
    manifests: Vec<ByteVec>,
    #[n(1)]
    rows: Vec<Row>,
}

#[derive(Clone, Encode, Decode)]
struct Row {
    #[n(0)]
    parity: ChunkId,
    /// The number of each member that has a chunk in the row, and that chunk.
    #[n(1)]
    cells: Vec<(usize, Entry)>,
}

impl Row {
    /// Its lengths decide how much memory rebuilding takes.
    fn is_possible(&self, members: usize) -> bool {
        self.cells.len() < members && self.cells.iter().all(|(member, entry)| *member < members && entry.is_possible())
    }
}

/// The chunks of a row are filled up with zeros to this length, which the code needs to be even.
fn width(cells: &[(usize, Entry)]) -> usize {
    cells.iter().map(|(_, entry)| entry.stored_len as usize).max().unwrap_or(0).next_multiple_of(2)
}

fn fetch(tap: &mut dyn Tap, id: ChunkId, exactly: Option<&Entry>, width: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(width);
    tap.read(id, exactly, &mut |_, stored| {
        bytes.extend_from_slice(stored);
        Ok(())
    })?;
    bytes.resize(width, 0);
    Ok(bytes)
}

fn unusable(cause: impl ToString) -> Error {
    Error::damaged(Path::new("the parity"), cause)
}

impl Group {
    /// Works out the parity that member `holder` keeps, and commits it to `store`, which has no key: what it covers is
    /// encrypted already. `tick` is called for each row.
    pub fn protect(&self, holder: usize, store: &Store, threads: usize, tick: &(dyn Fn() + Sync)) -> Result<()> {
        let (count, label) = (self.members.len(), &self.holders[holder].label);
        let (mut manifests, mut chains, mut rows) =
            (vec![Vec::new().into(); count], HashMap::new(), Vec::<Vec<_>>::new());
        for (member, Copies { sources, label }) in
            self.members.iter().enumerate().filter(|(member, _)| *member != holder)
        {
            let manifest = find_manifest(sources, label, |_| Ok(()))?;
            let mut dealt = manifest.chunks();
            dealt.retain(|id| (member + 1 + id.words()[0] as usize % (count - 1)) % count == holder);
            let chain = Chain::new(sources, label.id, &dealt);
            let mut entries = dealt.into_iter().map(|id| chain.find(id)).collect::<Result<Vec<_>>>()?;
            entries.sort_by_key(|entry| Reverse(entry.stored_len));
            rows.resize(rows.len().max(entries.len()), Vec::new());
            rows.iter_mut().zip(entries).for_each(|(row, entry)| row.push((member, entry)));
            manifests[member] = manifest.bytes.into();
            chains.insert(member, chain);
        }
        let batch = store.begin(label.id)?;
        let (writer, queue, done) =
            (batch.writer(Duration::MAX)?, Mutex::new(rows.into_iter()), Mutex::new(Vec::new()));
        on_threads(threads, || {
            let mut taps: HashMap<_, _> = chains.iter().map(|(member, chain)| (*member, chain.tap())).collect();
            std::iter::from_fn(|| lock(&queue).next()).try_for_each(|cells| {
                let chunks = cells.iter().filter_map(|(member, entry)| {
                    Some(fetch(taps.get_mut(member)?.as_mut(), entry.id, Some(entry), width(&cells)))
                });
                let chunks = chunks.collect::<Result<Vec<_>>>()?;
                let block = reed_solomon_simd::encode(chunks.len(), 1, chunks).map_err(unusable)?.swap_remove(0);
                let parity = writer.id_of(&block);
                if writer.claim(parity) {
                    writer.append(Entry::new(parity, block.len(), &block), &block)?;
                }
                lock(&done).push(Row { parity, cells });
                tick();
                Ok(())
            })
        })?;
        let table = minicbor::to_vec(Table { manifests, rows: std::mem::take(&mut lock(&done)) }).map_err(unusable)?;
        batch.commit(vec![writer.finish(0, &table)?], |_| label.summary.to_vec()).map(drop)
    }

    /// The tables that hold something of a member's, by holder.
    fn tables(&self, lost: usize) -> impl Iterator<Item = (usize, Result<Table>)> {
        let holders = self.holders.iter().enumerate().filter(move |(holder, _)| *holder != lost);
        holders.map(|(holder, Copies { sources, label })| {
            let reader = Reader::open(sources, label, 0, &Access::default());
            (holder, reader.and_then(|reader| minicbor::decode(reader.body()).map_err(unusable)))
        })
    }
}

/// One member's checkpoint, as the rest of its group can make it again.
#[allow(missing_docs)]
pub struct Parity {
    pub group: Group,
    pub lost: usize,
}

impl Source for Parity {
    fn name(&self, id: CheckpointId) -> PathBuf {
        format!("the parity of checkpoint {id}").into()
    }

    fn manifest(&self, id: CheckpointId) -> Result<Vec<u8>> {
        let found =
            self.group.tables(self.lost).find_map(|(_, table)| table.ok()?.manifests.into_iter().nth(self.lost));
        found.map(Into::into).ok_or_else(|| Error::NoCheckpoint { path: self.name(id), id })
    }

    fn open(&self, id: CheckpointId, wanted: &HashSet<ChunkId>) -> Result<Box<dyn Supply>> {
        let (count, mut rows) = (self.group.members.len(), HashMap::new());
        let (mut needed, mut failures) = (vec![Vec::new(); 2 * count], Vec::new());
        for (holder, table) in self.group.tables(self.lost) {
            for row in table.map_err(|error| failures.push(error)).into_iter().flat_map(|table| table.rows) {
                let place =
                    row.cells.iter().position(|(member, entry)| *member == self.lost && wanted.contains(&entry.id));
                let Some(place) = place.filter(|_| row.is_possible(count)) else { continue };
                row.cells.iter().for_each(|(member, entry)| needed[*member].push(entry.id));
                needed[count + holder].push(row.parity);
                rows.insert(row.cells[place].1.id, Recipe { holder: count + holder, row, place });
            }
        }
        let copies = self.group.members.iter().chain(&self.group.holders);
        let chains = copies.zip(needed).map(|(copies, needed)| Chain::new(&copies.sources, id, &needed)).collect();
        let why_missing = Error::gravest(failures).unwrap_or_else(|| unusable("it lacks a chunk"));
        Ok(Box::new(Rebuilder { rows, chains, why_missing }))
    }
}

struct Recipe {
    /// A position in [`Rebuilder::chains`].
    holder: usize,
    row: Row,
    /// The position of the lost chunk in the row.
    place: usize,
}

struct Rebuilder {
    rows: HashMap<ChunkId, Recipe>,
    /// The members, then the holders.
    chains: Vec<Chain>,
    why_missing: Error,
}

impl Supply for Rebuilder {
    fn entry(&self, id: ChunkId) -> Option<Entry> {
        self.rows.get(&id).map(|recipe| recipe.row.cells[recipe.place].1)
    }

    fn why_missing(&self) -> Error {
        self.why_missing.clone()
    }

    fn tap(&self) -> Box<dyn Tap + '_> {
        Box::new(Decoding { rebuilder: self, taps: self.chains.iter().map(Chain::tap).collect() })
    }
}

struct Decoding<'a> {
    rebuilder: &'a Rebuilder,
    taps: Vec<Box<dyn Tap + 'a>>,
}

impl Tap for Decoding<'_> {
    fn read(&mut self, id: ChunkId, exactly: Option<&Entry>, take: Take) -> Result<()> {
        let found = self.rebuilder.rows.get(&id).zip(self.rebuilder.entry(id));
        let found = found.filter(|(_, entry)| exactly.is_none_or(|wanted| wanted == entry));
        let (Recipe { holder, row, place }, entry) = found.ok_or_else(|| self.rebuilder.why_missing())?;
        let width = width(&row.cells);
        let parity = fetch(self.taps[*holder].as_mut(), row.parity, None, width)?;
        let others =
            row.cells.iter().enumerate().filter(|(index, _)| index != place).map(|(index, (member, entry))| {
                Ok((index, fetch(self.taps[*member].as_mut(), entry.id, Some(entry), width)?))
            });
        let others = others.collect::<Result<Vec<_>>>()?;
        let mut restored = reed_solomon_simd::decode(row.cells.len(), 1, others, [(0, parity)]).map_err(unusable)?;
        let stored = restored.get_mut(place).map(|bytes| &mut bytes[..entry.stored_len as usize]);
        let stored = stored.filter(|stored| entry.matches(stored)).ok_or("does not match its checksum");
        stored.and_then(|stored| take(&entry, stored)).map_err(|cause| unusable(format!("chunk {id} {cause}")))
    }
}
