// What makes nbgpu's text hard to read on this page: each fault as a sentence.
() => {
  const numbers = (color) => color.match(/[\d.]+/g).map(Number);
  const ancestors = (element) => (element ? [element, ...ancestors(element.parentElement)] : []);
  const over = ([r, g, b, alpha = 1], below, opacity = 1) =>
    [r, g, b].map((value, i) => value * alpha * opacity + below[i] * (1 - alpha * opacity));
  const linear = (value) => (value <= 10 ? value / 3294 : ((value / 255 + 0.055) / 1.055) ** 2.4);
  const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);

  const faults = [];
  const boxes = [];
  for (const report of document.querySelectorAll(".nbgpu")) {
    const edge = report.getBoundingClientRect().right;
    const walker = document.createTreeWalker(report, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      const node = walker.currentNode;
      const words = node.data.trim();
      if (!words) continue;
      const around = ancestors(node.parentElement).map((each) => [each, getComputedStyle(each)]);
      const styles = around.map(([, style]) => style);
      const behind = styles.reduceRight(
        (below, style) => over(numbers(style.backgroundColor), below),
        [255, 255, 255],
      );
      const opacity = styles.reduce((product, style) => product * style.opacity, 1);
      const ink = over(numbers(styles[0].color), behind, opacity);
      const [a, b] = [ink, behind].map((color) => luminance(color) + 0.05);
      const contrast = Math.max(a / b, b / a);
      if (contrast < 4.5) faults.push(`${words} has a contrast of ${contrast.toFixed(1)}`);
      if (parseFloat(styles[0].fontSize) < 12) faults.push(`${words} is too small`);

      const mayBeCut = around.find(
        ([each, style]) =>
          report.contains(each) && (style.textOverflow == "ellipsis" || style.overflowX == "auto"),
      );
      const limit = mayBeCut ? mayBeCut[0].getBoundingClientRect().right : Infinity;
      const range = document.createRange();
      range.selectNode(node);
      for (const { left, right, top, bottom } of range.getClientRects()) {
        const box = { node, words, left, right: Math.min(right, limit), top, bottom };
        if (box.right > edge + 1) faults.push(`${words} sticks out`);
        boxes.push(box);
      }
    }
  }
  boxes.forEach((a, index) => {
    for (const b of boxes.slice(index + 1)) {
      const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
      const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
      if (a.node != b.node && across > 1 && down > 3) faults.push(`${a.words} covers ${b.words}`);
    }
  });
  return boxes.length ? faults : ["there is no text"];
}
