//! Helpers for the tests of the state machines.

use arrow_schema::SchemaRef;
use cuarrow_memory::Device;

use super::replay::no_notifier;
use super::*;

pub(super) fn params(schema: &SchemaRef, window: u32) -> StreamParams {
    StreamParams { device: Device::host().uuid(), schema: schema::encode(schema).unwrap(), window }
}

/// Both ends of a connection on the host device, whose first stream has been accepted.
pub(super) fn pair(features: u64, schema: &SchemaRef, window: u32) -> (Sending, Receiving) {
    let mut sending = Sending::new(features, no_notifier());
    let mut receiving = Receiving::new(features, None, no_notifier());
    if features & STREAMS != 0 {
        sending = sending.served(String::new(), Default::default());
        sending.next_event();
    }
    sending.accept(FIRST_STREAM, params(schema, window));
    deliver(&mut receiving, sending.next_message().unwrap()).unwrap();
    (sending, receiving)
}

pub(super) fn deliver(
    endpoint: &mut impl Endpoint,
    Envelope { stream, message, descriptor }: Envelope,
) -> Result<()> {
    endpoint.receive(stream, message, &mut descriptor.into_iter().map(Ok).collect())
}
