//! Floating-point and vector state. It is stored by component, because processors lay components out differently.

use crate::proc::Memory;
use crate::types::Bytes;
use anyhow::{Context, Result};
use minicbor::{Decode, Encode};
use std::ops::Range;
use std::sync::LazyLock;
use zerocopy::IntoBytes;

/// The x87 and SSE registers. What follows them in the 512-byte area belongs to the kernel.
const LEGACY_BYTES: usize = 464;
const HEADER: usize = 512;
const EXTENDED: usize = 576;
const FRAME_MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];
pub const TILE_DATA: u32 = 18;

/// Where this processor keeps each component. In a virtual machine every `cpuid` traps, so it is asked once.
static PLACES: LazyLock<Vec<Range<usize>>> = LazyLock::new(|| {
    let supported = if Vector::has_xsave() { std::arch::x86_64::__cpuid_count(0xd, 0).eax } else { 0 };
    let place = |component: u32| match component >= 2 && supported >> component & 1 != 0 {
        true => {
            let leaf = std::arch::x86_64::__cpuid_count(0xd, component);
            leaf.ebx as usize..(leaf.ebx + leaf.eax) as usize
        }
        false => 0..0,
    };
    (0..32).map(place).collect()
});

#[derive(Clone, Debug, Encode, Decode)]
pub struct Vector {
    #[n(0)]
    legacy: Bytes,
    /// The components that are not in their initial state.
    #[n(1)]
    in_use: u32,
    #[n(2)]
    components: Vec<(u32, Bytes)>,
}

impl Vector {
    /// Without it, as in some virtual machines, an area ends before its header.
    pub fn has_xsave() -> bool {
        is_x86_feature_detected!("xsave")
    }

    /// The size of the largest `xsave` area.
    pub fn most_bytes() -> usize {
        PLACES.iter().map(|place| place.end).fold(EXTENDED, usize::max).next_multiple_of(8)
    }

    pub fn from_xsave(area: &[u8]) -> Result<Self> {
        let header = area.get(HEADER..).context("the vector state is cut short")?;
        let in_use = header.first_chunk().map_or(3, |bytes| u32::from_ne_bytes(*bytes));
        let components = (2..32).filter(|component| in_use >> component & 1 != 0).map(|component| {
            let bytes = area.get(PLACES[component as usize].clone()).context("the vector state is cut short")?;
            Ok((component, bytes.to_vec().into()))
        });
        Ok(Self {
            legacy: area[..LEGACY_BYTES].to_vec().into(),
            in_use,
            components: components.collect::<Result<_>>()?,
        })
    }

    pub fn from_frame(memory: &Memory, address: u64) -> Result<Self> {
        let [_, _, _, _, length]: [u32; 5] = memory.get(address + LEGACY_BYTES as u64)?;
        Self::from_xsave(&memory.bytes(address, (length as usize).clamp(HEADER, Self::most_bytes()))?)
    }

    pub fn uses(&self, component: u32) -> bool {
        self.in_use >> component & 1 != 0
    }

    /// The area as a signal frame holds it. Components that this processor lacks are left out: of those, only the
    /// protection-key rights can be in use once the processor's features have been checked.
    pub fn to_frame(&self) -> Vec<u8> {
        let (mut area, mut in_use) = (self.legacy.to_vec(), self.in_use & 3);
        area.resize(EXTENDED, 0);
        for (component, bytes) in &self.components {
            if let Some(place) = PLACES.get(*component as usize).filter(|place| place.len() == bytes.len()) {
                area.resize(area.len().max(place.end), 0);
                area[place.clone()].copy_from_slice(bytes);
                in_use |= 1 << component;
            }
        }
        let length = area.len() as u32;
        let description = [FRAME_MAGIC[0], length + 4, in_use | 3, 0, length];
        area[LEGACY_BYTES..][..size_of_val(&description)].copy_from_slice(description.as_bytes());
        area[HEADER..][..4].copy_from_slice(&in_use.to_ne_bytes());
        area.extend(FRAME_MAGIC[1].to_ne_bytes());
        area
    }
}
