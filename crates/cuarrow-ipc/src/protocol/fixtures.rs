//! What the tests of the state machines share.

use arrow_schema::SchemaRef;
use cuarrow_memory::Device;

use super::replay::silent;
use super::*;

pub(super) fn terms(schema: &SchemaRef, window: u32) -> Terms {
    Terms { device: Device::host().uuid(), schema: schema::encode(schema).unwrap(), window }
}

/// Both ends of a connection on the host device, whose first stream has been accepted.
pub(super) fn pair(features: u64, schema: &SchemaRef, window: u32) -> (Sending, Receiving) {
    let (mut sending, mut receiving) =
        (Sending::new(features, silent()), Receiving::new(features, None, silent()));
    if features & STREAMS != 0 {
        sending = sending.served(String::new(), Default::default());
        sending.next_event();
    }
    sending.accept(FIRST_STREAM, terms(schema, window));
    deliver(&mut receiving, sending.next().unwrap()).unwrap();
    (sending, receiving)
}

pub(super) fn deliver(
    role: &mut impl Role,
    Envelope { stream, message, descriptor }: Envelope,
) -> Result<()> {
    role.receive(stream, message, &mut descriptor.into_iter().map(Ok).collect())
}
