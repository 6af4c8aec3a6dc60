//! `cuarrow._native`. Comments on classes and methods are their docstrings, and `python/cuarrow/_native.pyi` has their types.

#![allow(missing_debug_implementations, reason = "no Rust program sees these types")]

mod aggregate;
mod allocators;
mod arguments;
mod array;
mod array_stream;
mod batch;
mod buffer;
mod capsules;
mod closable;
mod command;
mod compute;
mod concat;
mod contract;
mod device;
mod elementwise;
mod error;
mod exchange;
mod expression;
mod files;
mod host;
mod interpreter;
mod keyed;
mod lines;
mod owner;
mod parts;
mod pickling;
mod place;
mod plugin;
mod preview;
mod recipe;
mod reports;
mod requested;
mod resources;
mod select;
mod size;
mod spill;
mod tensor;
mod types;
mod value;
mod waiting;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        aggregate::{Aggregate, Aggregator, aggregate, count_rows},
        allocators::{
            Loan,
            torch::{supply_torch, take_torch_refusal},
        },
        array::Array,
        array_stream::{ArrayParts, ArrayStream},
        batch::RecordBatch,
        buffer::Buffer,
        capsules::import_array,
        command::run_command,
        compute::{
            compact, cumulative_sum, evaluate, filter, hash_partition, null_count, offsets, reduce,
            set_nvrtc_folders, sort_indices, take, try_nvrtc, validate, validity,
        },
        concat::{concat, concat_chunks},
        contract::check_resource_contract,
        device::{Device, ExecContext, Stream},
        elementwise::Elementwise,
        exchange::{
            bytes::{Export, export_handle, open_handle, read_ipc, write_ipc},
            client::{Client, Ticket},
            host_stream::HostStream,
            offers::{
                add_to_offer, are_offers_leaving, offer, still_waiting, take_offer, take_offered_arrays,
                withdraw_offer,
            },
            receiver::{Receiver, connect},
            sender::{Listener, Request, Sender, listen},
            server::Server,
        },
        expression::{Expr, col, if_else, lit},
        files::{Scan, read_file, scan_file, write_file},
        host::{HostArray, HostBatch},
        keyed::{JoinTable, distinct, encode, join, sort, top_k},
        owner::stop_releasing,
        pickling::unpickle,
        place::context_for,
        plugin::{describe_metered_leaks, read_meter, start_meter, stop_meter},
        preview::preview,
        reports::{
            ContractReport, LiveAllocation, MemoryReport, ReaderInfo, SendReport, ServerStatus, SpillReport,
            TableInfo, Usage,
        },
        resources::{
            Resource,
            adaptors::{FailNth, Limit, Logging, Poison, Retry, Statistics, Tracking},
            callback::Callback,
            check_resource_conforms,
            defaults::{default_resource, set_defaults},
            direct::{Direct, DriverPool, Managed},
            pools::{Arena, BySize, FixedSize, PinnedPool, Pool},
            reservation::Reservation,
        },
        select::{select, with_columns},
        spill::{SpillStore, Spillable},
        tensor::{
            import::{import_dlpack, import_interface},
            writable::WritableArray,
        },
        types::{DataType, Schema},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
