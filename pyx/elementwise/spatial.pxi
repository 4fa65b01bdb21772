# Layers that copy or pool whole pixels.

cdef inline void fill_zeros(real* target, Py_ssize_t count) noexcept nogil:
    """Set `count` values to 0."""
    cdef Py_ssize_t i
    for i in range(count):
        target[i] = 0


cdef class CopyRegion(Kernel):
    """target[n, top + y, left + x] = source[n, y, x] where both exist; the rest of `target` is set to 0.

    The offsets may be negative, so this implements padding, cropping, slicing and splitting.
    """

    cdef const real* source
    cdef real* target
    cdef Py_ssize_t source_height, source_width, height, width, top, left

    def __init__(self, source, target, Py_ssize_t top, Py_ssize_t left):
        cdef Py_ssize_t batch_size
        self.source_height, self.source_width = source.shape[1:]
        batch_size, self.height, self.width = target.shape
        self.top = top
        self.left = left
        if left >= self.width or left + self.source_width <= 0:
            raise ValueError(f"at left={left}, the source does not overlap the target")
        self.source = bind_input(self, source, batch_size * self.source_height * self.source_width)
        self.target = bind_output(self, target, batch_size * self.height * self.width)
        self.byte_count = min(source.nbytes, target.nbytes) + target.nbytes
        self.partition_work(batch_size * self.height, self.byte_count / sizeof(real))

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Write the target rows in [begin, end)."""
        cdef Py_ssize_t height = self.height
        cdef Py_ssize_t width = self.width
        cdef Py_ssize_t top = self.top
        cdef Py_ssize_t source_height = self.source_height
        cdef Py_ssize_t source_width = self.source_width
        cdef Py_ssize_t start = max(self.left, 0)
        cdef Py_ssize_t stop = min(self.left + source_width, width)
        cdef Py_ssize_t count = stop - start
        cdef Py_ssize_t y = begin % height
        cdef Py_ssize_t row, i
        cdef const real* image = self.source + begin // height * source_height * source_width + start - self.left
        cdef const real* source
        cdef real* target = self.target + begin * width
        for row in range(begin, end):
            if top <= y < top + source_height:
                source = image + (y - top) * source_width
                i = 0
                while i < count:
                    store_partial(target + start + i, load_partial(source + i, count - i), count - i)
                    i += LANES
                fill_zeros(target, start)
                fill_zeros(target + stop, width - stop)
            else:
                fill_zeros(target, width)
            target = target + width
            y = y + 1
            if y == height:
                image = image + source_height * source_width
                y = 0


cdef struct Region:
    Py_ssize_t top, bottom, left, right     # the half-open ranges of its pixels
    Py_ssize_t offset, stride               # channel c goes to offset + c * stride of the sample's output


cdef class RegionPool(Kernel):
    """Pools rectangles of `x` (batch_size, height, width, channels), which may overlap, into a flat `out`.

    Given `dy`, `out` receives the gradient of x. The first maximum receives the whole gradient.
    """

    cdef const real* x
    cdef const real* dy
    cdef real* out
    cdef const Region* regions
    cdef Py_ssize_t region_count, height, width, channels
    cdef bint is_max

    def __init__(self, x, dy, out, regions, bint is_max):
        cdef Py_ssize_t batch_size
        batch_size, self.height, self.width, self.channels = x.shape
        self.regions = <Region*>bind_offsets(self, regions)
        self.region_count = len(regions)
        self.is_max = is_max
        self.x = bind_input(self, x, x.size)
        self.dy = bind_input(self, dy, batch_size * self.region_count * self.channels)
        self.out = bind_output(self, out, batch_size * self.region_count * self.channels if dy is None else x.size)
        self.partition_work(batch_size * ceil_div(self.channels, LANES), 4.0 * x.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the work items in [begin, end). Each is one vector of one sample's channels."""
        cdef Py_ssize_t width = self.width
        cdef Py_ssize_t channels = self.channels
        cdef Py_ssize_t vector_count = ceil_div(channels, LANES)
        cdef Py_ssize_t item, c, lane_count, image_offset, output_offset, index, row, column, offset, i
        cdef real gradients[LANES]
        cdef vec value, pooled, area, gradient, contribution
        cdef Region region
        for item in range(begin, end):
            c = item % vector_count * LANES
            lane_count = min(channels - c, <Py_ssize_t>LANES)
            image_offset = item // vector_count * self.height * width * channels + c
            for i in range(self.height * width if self.dy else 0):
                store_partial(self.out + image_offset + i * channels, splat(0), lane_count)
            for index in range(self.region_count):
                region = self.regions[index]
                output_offset = item // vector_count * self.region_count * channels + region.offset + c * region.stride
                area = splat((region.bottom - region.top) * (region.right - region.left))
                pooled = splat(-INFINITY if self.is_max else 0)
                for row in range(region.top, region.bottom):
                    for column in range(region.left, region.right):
                        value = load_partial(self.x + image_offset + (row * width + column) * channels, lane_count)
                        pooled = max_propagating_nan(pooled, value) if self.is_max else pooled + value
                if not self.dy:
                    for i in range(lane_count):
                        self.out[output_offset + i * region.stride] = get_lane(
                            pooled if self.is_max else pooled / area, i
                        )
                    continue
                for i in range(lane_count):
                    gradients[i] = self.dy[output_offset + i * region.stride]
                gradient = load_partial(gradients, lane_count)
                contribution = gradient / area
                for row in range(region.top, region.bottom):
                    for column in range(region.left, region.right):
                        offset = image_offset + (row * width + column) * channels
                        if self.is_max:
                            contribution = blend(
                                equal(load_partial(self.x + offset, lane_count), pooled), gradient, splat(0)
                            )
                            gradient = gradient - contribution
                        store_partial(
                            self.out + offset, load_partial(self.out + offset, lane_count) + contribution, lane_count
                        )
