# The gate arithmetic of one sample at one time step, and its gradient. Only this differs between LSTM and GRU.
#
# Gates are in PyTorch's order: input (i), forget (f), candidate (g), output (o) for the LSTM, and reset (r),
# update (z), candidate (n) for the GRU. Each function handles the vector of hidden units from `j` on, of which
# `remaining` are valid. `padded_size` is `hidden_size` rounded up to LANES.

cdef enum:
    # The segments of a saved row, each of `padded_size` values.
    PREVIOUS_STATE = 0, CANDIDATE = 1
    INPUT = 2, FORGET = 3, OUTPUT = 4, PREVIOUS_CELL = 5
    RESET = 2, UPDATE = 3, STATE_PROJECTION = 4

cdef struct CellArgs:
    # The arrays of one sample at one step. In the backward pass, all but `saved` hold gradients.
    real* input_projection  # (gates, hidden_size)
    real* state_projection
    real* input_bias
    real* state_bias
    real* state             # h, padded to whole vectors
    real* cell              # c
    real* output            # or NULL
    real* saved             # or NULL


cpdef Py_ssize_t get_saved_stride(bint is_lstm, Py_ssize_t hidden_size) noexcept:
    """Return the number of values that the forward pass saves for one sample at one step."""
    return pad_stride((PREVIOUS_CELL + 1 if is_lstm else STATE_PROJECTION + 1) * round_up(hidden_size, LANES))


cdef inline vec compute_sigmoid(vec x) noexcept nogil:
    """Return 1 / (1 + exp(-x)), computed through tanh."""
    return splat(0.5) * vtanh(splat(0.5) * x) + splat(0.5)


cdef inline vec load_with_bias(
    const real* projection, const real* bias, Py_ssize_t offset, Py_ssize_t remaining
) noexcept nogil:
    """Return one vector of `projection` + `bias`."""
    return load_partial(projection + offset, remaining) + load_partial(bias + offset, remaining)


cdef inline vec load_preactivation(const CellArgs* args, Py_ssize_t offset, Py_ssize_t remaining) noexcept nogil:
    """Return one vector of the sum of both projections and both biases."""
    return (
        load_with_bias(args.input_projection, args.input_bias, offset, remaining)
        + load_with_bias(args.state_projection, args.state_bias, offset, remaining)
    )


cdef inline void compute_lstm(
    const CellArgs* args, Py_ssize_t hidden_size, Py_ssize_t padded_size, Py_ssize_t j, Py_ssize_t remaining
) noexcept nogil:
    """Update one vector of an LSTM's state and cell, and save the activations if `saved` is not NULL."""
    cdef vec i = compute_sigmoid(load_preactivation(args, j, remaining))
    cdef vec f = compute_sigmoid(load_preactivation(args, hidden_size + j, remaining))
    cdef vec g = vtanh(load_preactivation(args, 2 * hidden_size + j, remaining))
    cdef vec o = compute_sigmoid(load_preactivation(args, 3 * hidden_size + j, remaining))
    cdef vec previous_cell = load(args.cell + j)
    cdef vec cell = f * previous_cell + i * g
    if args.saved != NULL:
        store(args.saved + PREVIOUS_STATE * padded_size + j, load(args.state + j))
        store(args.saved + CANDIDATE * padded_size + j, g)
        store(args.saved + INPUT * padded_size + j, i)
        store(args.saved + FORGET * padded_size + j, f)
        store(args.saved + OUTPUT * padded_size + j, o)
        store(args.saved + PREVIOUS_CELL * padded_size + j, previous_cell)
    store(args.cell + j, cell)
    store(args.state + j, o * vtanh(cell))


cdef inline void compute_gru(
    const CellArgs* args, Py_ssize_t hidden_size, Py_ssize_t padded_size, Py_ssize_t j, Py_ssize_t remaining
) noexcept nogil:
    """Update one vector of a GRU's state, and save the activations if `saved` is not NULL."""
    cdef vec r = compute_sigmoid(load_preactivation(args, j, remaining))
    cdef vec z = compute_sigmoid(load_preactivation(args, hidden_size + j, remaining))
    cdef vec state_projection = load_with_bias(args.state_projection, args.state_bias, 2 * hidden_size + j, remaining)
    cdef vec previous_state = load(args.state + j)
    cdef vec n = vtanh(
        load_with_bias(args.input_projection, args.input_bias, 2 * hidden_size + j, remaining) + r * state_projection
    )
    if args.saved != NULL:
        store(args.saved + PREVIOUS_STATE * padded_size + j, previous_state)
        store(args.saved + CANDIDATE * padded_size + j, n)
        store(args.saved + RESET * padded_size + j, r)
        store(args.saved + UPDATE * padded_size + j, z)
        store(args.saved + STATE_PROJECTION * padded_size + j, state_projection)
    store(args.state + j, n + z * (previous_state - n))


cdef inline vec flush_to_zero(vec gradient) noexcept nogil:
    """Return `gradient` with tiny values set to 0. A vanishing gradient would become denormal, which is slow."""
    return blend(less(gradient, splat(1e-24)) & less(splat(-1e-24), gradient), splat(0), gradient)


cdef inline void store_gate_gradient(
    real* gates, real* bias, Py_ssize_t offset, Py_ssize_t remaining, vec gradient
) noexcept nogil:
    """Store one vector of `gradient` in `gates`, and add it to `bias`."""
    store_partial(gates + offset, gradient, remaining)
    store_partial(bias + offset, load_partial(bias + offset, remaining) + gradient, remaining)


cdef inline void compute_lstm_backward(
    const CellArgs* args, vec dh, Py_ssize_t hidden_size, Py_ssize_t padded_size, Py_ssize_t j, Py_ssize_t remaining
) noexcept nogil:
    """Backpropagate the state gradient `dh` through one vector of an LSTM cell.

    Both projections have the same gradient, and so do both biases, so only the input's are written.
    """
    cdef const real* saved = args.saved + j
    cdef vec i = load(saved + INPUT * padded_size)
    cdef vec f = load(saved + FORGET * padded_size)
    cdef vec g = load(saved + CANDIDATE * padded_size)
    cdef vec o = load(saved + OUTPUT * padded_size)
    cdef vec previous_cell = load(saved + PREVIOUS_CELL * padded_size)
    cdef vec one = splat(1)
    cdef vec tanh_cell = vtanh(f * previous_cell + i * g)
    cdef vec dc = flush_to_zero(load(args.cell + j)) + dh * o * (one - tanh_cell * tanh_cell)
    store_gate_gradient(args.input_projection, args.input_bias, j, remaining, dc * g * i * (one - i))
    store_gate_gradient(
        args.input_projection, args.input_bias, hidden_size + j, remaining, dc * previous_cell * f * (one - f)
    )
    store_gate_gradient(args.input_projection, args.input_bias, 2 * hidden_size + j, remaining, dc * i * (one - g * g))
    store_gate_gradient(
        args.input_projection, args.input_bias, 3 * hidden_size + j, remaining, dh * tanh_cell * o * (one - o)
    )
    store(args.cell + j, dc * f)


cdef inline void compute_gru_backward(
    const CellArgs* args, vec dh, Py_ssize_t hidden_size, Py_ssize_t padded_size, Py_ssize_t j, Py_ssize_t remaining
) noexcept nogil:
    """Backpropagate the state gradient `dh` through one vector of a GRU cell."""
    cdef const real* saved = args.saved + j
    cdef vec r = load(saved + RESET * padded_size)
    cdef vec z = load(saved + UPDATE * padded_size)
    cdef vec n = load(saved + CANDIDATE * padded_size)
    cdef vec one = splat(1)
    cdef vec dn = dh * (one - z) * (one - n * n)
    cdef vec dr = dn * load(saved + STATE_PROJECTION * padded_size) * r * (one - r)
    cdef vec dz = dh * (load(saved + PREVIOUS_STATE * padded_size) - n) * z * (one - z)
    store_gate_gradient(args.input_projection, args.input_bias, j, remaining, dr)
    store_gate_gradient(args.input_projection, args.input_bias, hidden_size + j, remaining, dz)
    store_gate_gradient(args.input_projection, args.input_bias, 2 * hidden_size + j, remaining, dn)
    store_gate_gradient(args.state_projection, args.state_bias, j, remaining, dr)
    store_gate_gradient(args.state_projection, args.state_bias, hidden_size + j, remaining, dz)
    store_gate_gradient(args.state_projection, args.state_bias, 2 * hidden_size + j, remaining, dn * r)
    store(args.state + j, dh * z)


cdef inline void compute_cell_vector(
    const CellArgs* args, bint is_lstm, bint BACKWARD, Py_ssize_t hidden_size, Py_ssize_t j, Py_ssize_t remaining
) noexcept nogil:
    """Run the forward or backward pass on one vector of hidden units, including the layer's output or its gradient."""
    cdef Py_ssize_t padded_size = round_up(hidden_size, LANES)
    cdef vec dh
    if BACKWARD:
        dh = (
            flush_to_zero(load(args.state + j))
            + (load_partial(args.output + j, remaining) if args.output else splat(0))
        )
        if is_lstm:
            compute_lstm_backward(args, dh, hidden_size, padded_size, j, remaining)
        else:
            compute_gru_backward(args, dh, hidden_size, padded_size, j, remaining)
        return
    if is_lstm:
        compute_lstm(args, hidden_size, padded_size, j, remaining)
    else:
        compute_gru(args, hidden_size, padded_size, j, remaining)
    if args.output:
        store_partial(args.output + j, load(args.state + j), remaining)


cdef inline void compute_cell(
    const CellArgs* args, bint is_lstm, bint BACKWARD, Py_ssize_t hidden_size, Py_ssize_t prefetch_offset
) noexcept nogil:
    """Run the forward or backward pass on all hidden units.

    It prefetches the sample's next output, at `prefetch_offset` from this one, which no other prefetching covers.
    """
    cdef Py_ssize_t full_vector_units = hidden_size - hidden_size % LANES
    cdef Py_ssize_t j
    for j from 0 <= j < full_vector_units by LANES:
        compute_cell_vector(args, is_lstm, BACKWARD, hidden_size, j, LANES)
        if args.output:
            prefetch(args.output + prefetch_offset + j)
    if full_vector_units < hidden_size:
        compute_cell_vector(args, is_lstm, BACKWARD, hidden_size, full_vector_units, hidden_size - full_vector_units)
